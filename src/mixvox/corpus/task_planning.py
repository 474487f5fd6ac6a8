"""Creates the tasks of a job: which entries it processes, and the output path of each.

Tasks are generated lazily, one directory at a time, so memory use does not grow with the size of the tree.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mixvox.corpus.file_discovery import DirectoryListing, check_regular_file, find_mxv_files, walk_tree
from mixvox.corpus.output_names import assign_output_stems
from mixvox.corpus.task import Task
from mixvox.errors import MixvoxError
from mixvox.files.atomic_file import find_abandoned_files

if TYPE_CHECKING:
    from mixvox.corpus.restoration import RestorationPlan

type TaskSource = DirectoryMapping | FileListing | SingleTask


class ScanResult(NamedTuple):
    """The result of the pass over a tree that precedes a job."""

    task_count: int
    abandoned_files: Sequence[Path] = ()  # the temporary files that killed jobs left


@dataclass(frozen=True)
class DirectoryMapping:
    """The tasks that reproduce the tree under `input_directory` in `output_directory`.

    The output directory may be the input directory, or be inside it.

    Attributes:
        input_suffixes: The suffixes of the files that have priority when output names collide.
        output_suffix: The suffix of every converted output, or "" if `plan_restoration` names the outputs.
        is_input: Returns whether the job converts a file. It reads the file, so it is called only if a name depends
            on the answer.
        copy_other_files: Whether the files that the job does not convert are copied, rather than excluded.
        plan_restoration: For `--format original`, returns the output name and the additional tracks of a .mxv file.
    """

    input_directory: Path
    output_directory: Path
    input_suffixes: frozenset[str]
    output_suffix: str
    is_input: Callable[[Path], bool]
    copy_other_files: bool = True
    plan_restoration: Callable[[Path], RestorationPlan] | None = None

    def __post_init__(self) -> None:
        # For example, with the input directory a and the output directory ., the outputs of a/a would be written to a.
        input_root, output_root = self._resolve_roots()
        if input_root != output_root and input_root.is_relative_to(output_root):
            subdirectory = input_root / input_root.relative_to(output_root)
            if subdirectory.is_dir():
                raise MixvoxError(
                    f"the outputs of {subdirectory} would be among the inputs; name another output directory"
                )

    def scan_tree(self) -> ScanResult:
        """Count the tasks, and find the abandoned temporary files in both trees."""
        task_count, abandoned_files = 0, set()
        for listing in self._walk_inputs():
            task_count += len(listing.names) + len(listing.aliases) + listing.is_empty
            abandoned_files.update(find_abandoned_files(self._map_directory(listing.path)))
            if listing.has_temporary_files:
                abandoned_files.update(find_abandoned_files(listing.path))
        return ScanResult(task_count, sorted(abandoned_files))

    def __iter__(self) -> Iterator[Task]:
        create_file_tasks = self._create_restoration_tasks if self.plan_restoration else self._create_conversion_tasks
        for listing in self._walk_inputs():
            output_directory = self._map_directory(listing.path)
            if self._is_inside_output(listing.path):
                # A file that is already in the output tree serves as its own copy.
                yield from create_file_tasks(listing, output_directory, copy_directory=listing.path)
            else:
                yield from self._create_directory_tasks(listing, output_directory)
                yield from create_file_tasks(listing, output_directory, copy_directory=output_directory)

    def _create_directory_tasks(self, listing: DirectoryListing, output_directory: Path) -> Iterator[Task]:
        """Yield a task for the directory if it is empty, and one for each of its aliases."""
        if listing.is_empty and listing.path != self.input_directory:
            yield Task(listing.path, output_directory, entry_type="empty directory")
        for name, target in listing.aliases.items():
            link_target = os.path.relpath(target, listing.path)
            yield Task(listing.path / name, output_directory / name, entry_type="link", link_target=link_target)

    def _create_conversion_tasks(
        self, listing: DirectoryListing, output_directory: Path, copy_directory: Path
    ) -> Iterator[Task]:
        """Yield a task for each file, whose output is named after the file."""
        output_names = assign_output_stems(
            listing.names, self.input_suffixes, self.output_suffix, lambda name: self._is_converted(listing.path / name)
        )
        for name, stem, reserved_stems, has_copy_conflict in output_names:
            destination = output_directory / (stem + self.output_suffix)
            copy_path = copy_directory / name if self.copy_other_files and not has_copy_conflict else None
            yield Task(listing.path / name, destination, reserved_stems, copy_path=copy_path)

    def _create_restoration_tasks(
        self, listing: DirectoryListing, output_directory: Path, copy_directory: Path
    ) -> Iterator[Task]:
        """Yield a task for each original to restore under its stored name, and one for each other file.

        Stored names can collide if .mxv files were renamed, or moved together from several directories.
        """
        assert self.plan_restoration is not None
        paths = [listing.path / name for name in sorted(listing.names)]
        plans = {path: self.plan_restoration(path) for path in paths if self._is_converted(path)}
        additional_track_paths = {track for plan in plans.values() for track in plan.additional_tracks}
        paths = [path for path in paths if path not in additional_track_paths]
        name_counts = Counter(plans[path].name if path in plans else path.name for path in paths)
        used_names = set(name_counts)
        copied_names = {path.name for path in paths if path not in plans}
        # After a collision, a stored name such as a.wav goes to a copied file of that name, or else to a.wav.mxv, or
        # else to a.mxv, and never to b.mxv. The other files take their fallback names.
        by_priority = sorted(plans, key=lambda path: path.stem == plans[path].name)
        owners = {plans[path].name: path for path in by_priority if plans[path].name == plans[path].fallback_name}
        for path in paths:
            if path not in plans:
                copy_path = copy_directory / path.name if self.copy_other_files else None
                yield Task(path, output_directory / path.name, copy_path=copy_path)
                continue
            name, fallback_name, additional_tracks = plans[path]
            if name_counts[name] > 1 and (name in copied_names or owners.get(name) != path):
                name = fallback_name
                while name in used_names:
                    name = Path(name).with_stem(Path(name).stem + "_").name
                used_names.add(name)
            yield Task(path, output_directory / name, additional_tracks=additional_tracks)

    def _walk_inputs(self) -> Iterator[DirectoryListing]:
        """Yield the listings of the input tree, without the job's own outputs if those are inside it."""
        for listing in walk_tree(self.input_directory):
            if self.output_suffix and self._is_inside_output(listing.path):
                yield listing._replace(names=[name for name in listing.names if not name.endswith(self.output_suffix)])
            else:
                yield listing

    def _map_directory(self, directory: Path) -> Path:
        """Return the directory of the output tree that corresponds to `directory` of the input tree."""
        return self.output_directory / directory.relative_to(self.input_directory)

    def _is_converted(self, path: Path) -> bool:
        """Return the result of `is_input` for a readable regular file, and False for anything else."""
        with suppress(MixvoxError, OSError):  # the file's task reports the error
            check_regular_file(path)
            return self.is_input(path)
        return False

    def _is_inside_output(self, directory: Path) -> bool:
        """Return whether `directory` is in the output tree. It never is if that tree strictly contains all inputs."""
        input_root, output_root = self._resolve_roots()
        if input_root != output_root and input_root.is_relative_to(output_root):
            return False
        return directory.resolve().is_relative_to(output_root)

    def _resolve_roots(self) -> tuple[Path, Path]:
        return self.input_directory.resolve(), Path(os.path.realpath(self.output_directory))


@dataclass(frozen=True)
class FileListing:
    """A task with no output for each file in `paths`, and for each .mxv file under the directories in `paths`."""

    paths: Sequence[Path]

    def scan_tree(self) -> ScanResult:
        """Count the tasks, and find the abandoned temporary files."""
        listings = (listing for path in self.paths if path.is_dir() for listing in walk_tree(path))
        directories = (listing.path for listing in listings if listing.has_temporary_files)
        task_count = sum(1 for _ in self)
        return ScanResult(task_count, [file for directory in directories for file in find_abandoned_files(directory)])

    def __iter__(self) -> Iterator[Task]:
        explicit_paths = set(self.paths)
        return (Task(path, is_explicit=path in explicit_paths) for path in find_mxv_files(self.paths))


@dataclass(frozen=True)
class SingleTask:
    """One task, for verifying a single file against its original."""

    task: Task

    def scan_tree(self) -> ScanResult:
        return ScanResult(task_count=1)

    def __iter__(self) -> Iterator[Task]:
        yield self.task
