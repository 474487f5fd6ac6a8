"""The distance between two clips in the first layers of Whisper's encoder (Radford et al., 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mixvox.errors import MixvoxError

MODEL_NAME = "openai/whisper-base"
_LAYER_COUNT = 4  # the first layers describe the signal, and later ones the words
_WINDOW_SIZE, _HOP_SIZE, _DYNAMIC_RANGE_BELS = 400, 160, 8  # of Whisper's log-mel front end
_INPUT_GAIN = 0.05  # from unit reference level to -26 dBFS


class WhisperDistance(nn.Module):
    mel_filters: Tensor
    window: Tensor

    def __init__(self) -> None:
        """Load the weights, which are downloaded into the Hugging Face cache on first use."""
        super().__init__()
        import transformers

        transformers.logging.set_verbosity_error()  # it would list every layer that is left out
        transformers.logging.disable_progress_bar()
        try:
            whisper = transformers.WhisperModel.from_pretrained(
                MODEL_NAME, encoder_layers=_LAYER_COUNT, decoder_layers=0, dtype=torch.float32
            )
        except OSError as error:
            raise MixvoxError(
                f"cannot download {MODEL_NAME} (290 MB), which --learned-losses requires; check the connection to "
                "huggingface.co, or set HF_HOME to a cache that holds the model"
            ) from error
        self.encoder = whisper.encoder.eval().requires_grad_(False)
        self.register_buffer("mel_filters", torch.tensor(transformers.WhisperFeatureExtractor().mel_filters).float())
        self.register_buffer("window", torch.hann_window(_WINDOW_SIZE))

    def forward(self, original: Tensor, decoded: Tensor) -> Tensor:
        """Return each clip's mean absolute feature difference, in standard deviations of the features."""
        expected_mel, actual_mel = self._compute_log_mel(original), self._compute_log_mel(decoded)
        floor = expected_mel.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE_BELS
        feature_pairs = zip(
            *(self._compute_features(x.maximum(floor)) for x in (expected_mel, actual_mel)), strict=True
        )
        distances = [(actual - expected).abs().mean((1, 2)) / expected.std() for expected, actual in feature_pairs]
        return torch.stack(distances).mean(0)

    def _compute_log_mel(self, samples: Tensor) -> Tensor:
        frames = (_INPUT_GAIN * samples).unfold(1, _WINDOW_SIZE, _HOP_SIZE) * self.window
        power = torch.view_as_real(torch.fft.rfft(frames)).square().sum(-1)
        return (power @ self.mel_filters + 1e-10).log10().mT

    def _compute_features(self, log_mel: Tensor) -> list[Tensor]:
        """Return the output of the convolutions and of each layer. The encoder's own `forward` would pad to 30 s."""
        hidden = functional.gelu(self.encoder.conv2(functional.gelu(self.encoder.conv1(log_mel / 4 + 1)))).mT
        features = [hidden]
        hidden = hidden + self.encoder.embed_positions.weight[: hidden.shape[1]]
        for layer in self.encoder.layers:
            hidden = layer(hidden, None)
            features.append(hidden)
        return features
