"""The syntax of the lossless payload, from the largest unit to the smallest.

| Module         | Purpose                                                                  |
| -------------- | ------------------------------------------------------------------------ |
| `slices`       | Independently decodable slices, each with a checksum of its samples      |
| `channel`      | A channel's samples as integers on a grid, and what those integers omit  |
| `predictor`    | The prediction of each integer, and of the size of its error             |
| `distribution` | The range coding of one integer, given that prediction                   |

Normative (bit-exact).
"""
