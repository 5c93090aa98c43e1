"""Runs a model by Transformers' own definition, over the paged cache and the backend's ops.

Each token is a batch entry of length 1. Nothing but attention can then mix tokens, so no request
reaches another, and a model that mixes them in another way fails the comparison at load.

| File | Job |
|---|---|
| `definition` | Finds the class, refuses what a config shows, and loads the weights |
| `survey` | Learns the model's attention, and compares the model with the unmodified one |
| `attention` | What is registered with Transformers' attention interface |
| `swapping`, `recognition`, `modules` | Replace submodules by the backend's ops |
| `model` | The result, as a `Model` |

These files import Transformers' models, which takes seconds. Import them only for such a model.
"""
