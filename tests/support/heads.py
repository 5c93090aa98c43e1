"""Draft heads with random weights: their checkpoints, and what they should compute."""

import copy
import json

import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers.modeling_layers import MtpLayer

from support.checkpoints import AWKWARD, VOCAB, editing_tensors, randomize

_QWEN_NAMES = {
    "mtp_block.": "mtp.layers.0.",
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "post_norm.": "mtp.norm.",
}


class Oracle:
    """Drafts from scratch, with no cache. Row `p` pairs a state with the token at `p + 1`."""

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        """The logits from which each of the draft tokens after `tokens` is drawn."""
        states = self.first_states(torch.tensor([tokens[:-1]]))
        for count in range(len(drafts)):
            state = self.next_states(states, torch.tensor(tokens[1:] + drafts[:count]))[-1:]
            states = torch.cat([states, state])
            yield self.logits(state)[0]


class Mtp(Oracle):
    """Transformers' own `MtpLayer`, with the kinds of attention and MLP that these layers have."""

    def __init__(self, model, attention_of=1, mlp_of=1):
        self.model = model
        self.body = body = model.get_decoder()
        block = copy.deepcopy(body.layers[attention_of])
        block.mlp = copy.deepcopy(body.layers[mlp_of].mlp)
        block.register_forward_hook(lambda _, __, out: out[0] if isinstance(out, tuple) else out)
        self.layer = randomize(MtpLayer(body.config, lambda *_: block, type(body.norm), 0)).eval()

    def add_to(self, folder):
        names = _QWEN_NAMES
        if "qwen" not in self.body.config.model_type:
            block = f"model.layers.{len(self.body.layers)}."
            names = {name: block + name for name in names}
            names |= {"mtp_block.": block, "post_norm.": f"{block}shared_head.norm."}
        with editing_tensors(folder) as tensors:
            for name, tensor in self.layer.state_dict().items():
                part, rest = name.split(".", 1)
                tensors[names[f"{part}."] + rest] = tensor.clone()

    def first_states(self, tokens):
        return self.body(tokens, use_cache=False).last_hidden_state[0]

    def next_states(self, states, tokens):
        embedded, positions = self._inputs(tokens)
        angles = self.body.rotary_emb(embedded, positions)
        count = len(tokens)
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        if hasattr(self.layer.mtp_block.self_attn, "indexer"):  # it takes running counts of tokens
            mask = torch.arange(count + 1)[None]
        return self.layer(embedded, states[None], angles, mask, torch.arange(count)[None], None)[0]

    def logits(self, states):
        return self.model.lm_head(states)

    def _inputs(self, tokens):
        positions = torch.arange(len(tokens))[None]
        if hasattr(self.body.rotary_emb, "mrope_section"):
            positions = positions.expand(3, 1, -1)
        return self.body.embed_tokens(tokens[None]), positions


class MtpWithImages(Mtp):
    """For a prompt with these images. Its rows take the embeddings that the model's body took."""

    def __init__(self, model, image_inputs):
        super().__init__(model)
        self.image_inputs = image_inputs
        self.body.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, body, args, kwargs):
        self.embedded = kwargs["inputs_embeds"]
        self.positions = kwargs["position_ids"][-3:]

    def first_states(self, tokens):
        types = (tokens == self.model.config.image_token_id).int()
        outputs = self.model.model(tokens, mm_token_type_ids=types, **self.image_inputs)
        return outputs.last_hidden_state[0]

    def _inputs(self, tokens):
        known = self.embedded.shape[1]
        later = self.body.embed_tokens(tokens[None, known - 1 :])
        positions = self.positions[..., -1:] + torch.arange(1, len(tokens) - known + 1)
        embedded = torch.cat([self.embedded[:, 1:], later], 1)
        return embedded, torch.cat([self.positions, positions], -1)


class Eagle3(Oracle):
    """EAGLE-3 in plain torch. It reads the inputs of `layers`, and has `options` in its config."""

    HEADS, KV_HEADS, HEAD_SIZE, INNER, THETA, EPS = 6, 2, 10, 37, 500.0, 1e-5

    def __init__(self, model, layers, *, width=None, vocabulary=150, **options):
        self.model = model
        self.layers = layers
        self.options = options
        features = model.config.hidden_size
        self.width = width or features
        generator = torch.Generator().manual_seed(2)
        self.tokens = torch.randperm(VOCAB, generator=generator)[:vocabulary].sort().values

        shapes = self._shapes(self.width, features)
        if width:
            shapes["embed_tokens"] = (VOCAB, width)
        self.weights = {}
        for name, shape in shapes.items():
            values = torch.randn(shape, generator=generator)
            self.weights[name] = values * shape[1] ** -0.5 if shape[1:] else 1 + 0.2 * values

    def _shapes(self, width, features):
        q = self.HEADS * self.HEAD_SIZE
        kv = self.KV_HEADS * self.HEAD_SIZE
        shapes = {
            "fc": (width, 3 * features),
            "midlayer.input_layernorm": (width,),
            "midlayer.hidden_norm": (width,),
            "midlayer.self_attn.q_proj": (q, 2 * width),
            "midlayer.self_attn.k_proj": (kv, 2 * width),
            "midlayer.self_attn.v_proj": (kv, 2 * width),
            "midlayer.self_attn.o_proj": (width, q),
            "midlayer.post_attention_layernorm": (width,),
            "midlayer.mlp.gate_proj": (self.INNER, width),
            "midlayer.mlp.up_proj": (self.INNER, width),
            "midlayer.mlp.down_proj": (width, self.INNER),
            "norm": (width,),
            "lm_head": (len(self.tokens), width),
        }
        if self.options.get("norm_before_fc"):
            shapes["input_norm"] = (3 * features,)
        if self.options.get("fc_norm"):
            shapes |= {f"fc_norm.{index}": (features,) for index in range(3)}
        return shapes

    def write(self, folder, *, speculators=False):
        layer = {
            "model_type": "llama",
            "vocab_size": VOCAB,
            "hidden_size": self.width,
            "intermediate_size": self.INNER,
            "num_hidden_layers": 1,
            "num_attention_heads": self.HEADS,
            "num_key_value_heads": self.KV_HEADS,
            "head_dim": self.HEAD_SIZE,
            "rope_theta": self.THETA,
            "rms_norm_eps": self.EPS,
            "max_position_embeddings": 16,  # published drafts state less than their model's too
        }
        config = {"draft_vocab_size": len(self.tokens), **self.options}
        if self.width != AWKWARD["hidden_size"]:
            config["target_hidden_size"] = self.model.config.hidden_size
        tensors = {f"{name}.weight": weight for name, weight in self.weights.items()}
        tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
        tensors["t2d"] = torch.isin(torch.arange(VOCAB), self.tokens)

        if speculators:
            config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
            tensors = {name.replace("midlayer", "layers.0"): each for name, each in tensors.items()}
        else:
            config |= {"architectures": ["LlamaForCausalLMEagle3"], **layer}
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
        return folder

    def first_states(self, tokens):
        inputs = self.model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        parts = [inputs[layer][0] for layer in self.layers]
        if self.options.get("fc_norm"):
            parts = [self._norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)]
        features = torch.cat(parts, -1)
        if self.options.get("norm_before_fc"):
            features = self._norm("input_norm", features)
        return self._linear("fc", features)

    def next_states(self, states, tokens):
        table = self.weights.get("embed_tokens", self.model.get_input_embeddings().weight)
        normed = self._norm("midlayer.hidden_norm", states)
        pairs = torch.cat([self._norm("midlayer.input_layernorm", table[tokens]), normed], -1)
        q, k, v = (
            self._linear(f"midlayer.self_attn.{name}_proj", pairs)
            .view(len(tokens), -1, self.HEAD_SIZE)
            .transpose(0, 1)
            for name in "qkv"
        )
        mixed = functional.scaled_dot_product_attention(
            self._rotated(q), self._rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = normed if self.options.get("norm_before_residual") else states
        x = x + self._linear("midlayer.self_attn.o_proj", mixed.transpose(0, 1).flatten(1))

        y = self._norm("midlayer.post_attention_layernorm", x)
        gate = functional.silu(self._linear("midlayer.mlp.gate_proj", y))
        inner = gate * self._linear("midlayer.mlp.up_proj", y)
        x = x + self._linear("midlayer.mlp.down_proj", inner)
        return self._norm("norm", x) if self.options.get("norm_output") else x

    def logits(self, states):
        hidden = states if self.options.get("norm_output") else self._norm("norm", states)
        logits = torch.full((len(states), VOCAB), -torch.inf)
        logits[:, self.tokens] = self._linear("lm_head", hidden)
        return logits

    def _linear(self, name, x):
        return x @ self.weights[name].T

    def _norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.weights[name], self.EPS)

    def _rotated(self, x):
        frequencies = self.THETA ** -(torch.arange(0, self.HEAD_SIZE, 2) / self.HEAD_SIZE)
        angles = torch.outer(torch.arange(x.shape[1]).float(), frequencies)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)
