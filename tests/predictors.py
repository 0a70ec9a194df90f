"""Tiny Qwen3.5 checkpoints with a layer for multi-token prediction, and that layer composed of transformers' own."""

import copy

import numpy as np
import torch

from tests.support import edit_json, edit_tensors, save_tiny_model, step_inputs

# Where the two agree: how much the model's other layers count, and how much noise the predictor has.
FAINT = 0.0003


class Predictor(torch.nn.Module):
    """Under the checkpoints' names. It is a noisy copy of the model's layer of attention, fed a noisy embedding."""

    def __init__(self, model, noise):
        super().__init__()
        width, norm = model.config.hidden_size, model.model.norm
        self.layers = torch.nn.ModuleList([copy.deepcopy(model.model.layers[1], {id(model.config): model.config})])
        self.norm, self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (copy.deepcopy(norm) for _ in range(3))
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding.weight.normal_(0, 0.2)
        self.pre_fc_norm_hidden.weight.normal_(0, 0.2)
        for weight in (*self.layers.parameters(), self.norm.weight):
            weight += noise * torch.randn_like(weight)
        self.fc.weight.normal_(0, noise / 2)
        self.fc.weight[:, :width] += torch.diag(0.2 / (1 + self.pre_fc_norm_embedding.weight))

    def forward(self, embedded, previous, rotary):
        """Row i has the embedding of token i + 1, and the model's output for token i."""
        rows = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(previous)], -1))[None]
        length = len(embedded)
        mask = torch.full((1, 1, length, length), -torch.inf, dtype=rows.dtype).triu(1)
        # Only the distances between positions matter, but for the rounding of the angles.
        rotation = rotary(rows, torch.arange(1, length + 1).expand(3, 1, -1))
        return self.norm(self.layers[0](rows, position_embeddings=rotation, attention_mask=mask))[0]


class Reference:
    def __init__(self, model, predictor):
        # Only the eager experts run in float64.
        model.set_experts_implementation("eager")
        self.model, self.predictor = model.double(), predictor.double()

    @torch.no_grad()
    def guesses(self, token_ids, guessed_ids=()):
        """The logits for the token after `token_ids`, and then for the one after each of `guessed_ids`."""
        inner = self.model.model
        previous = inner(torch.tensor([token_ids[:-1]]), use_cache=False).last_hidden_state[0]
        embedded = inner.embed_tokens(torch.tensor([*token_ids[1:], *guessed_ids]))
        while len(previous) <= len(embedded):
            outputs = self.predictor(embedded[: len(previous)], previous, inner.rotary_emb)
            previous = torch.cat([previous, outputs[-1:]])
        return self.model.lm_head(previous[len(token_ids) - 1 :]).numpy()


@torch.no_grad()
def save_with_predictor(folder, model_type="qwen3_5_text", agrees=True, stacks_experts=False, **overrides):
    """If the predictor `agrees` with its model, most of its guesses are right. If not, it is random.

    Qwen3.5's checkpoints have a tensor for each of the predictor's experts, and Qwen3.6's have them stacked.
    """
    model = save_tiny_model(folder, model_type, **overrides)
    embedding = model.model.embed_tokens.weight
    embedding *= 0.2 / embedding.square().mean(1, keepdim=True).sqrt()
    for name, weight in model.named_parameters():
        if agrees and ".layers.1." not in name and ("out_proj" in name or "down_proj" in name):
            weight *= FAINT
        # These norms add 1 themselves. With more gain, each further guess would multiply the rounding errors.
        if name.endswith(("q_norm.weight", "k_norm.weight", "layernorm.weight")):
            weight -= 1
    model.save_pretrained(folder)

    predictor = Predictor(model, FAINT if agrees else 0.1).eval()
    tensors = {f"mtp.{name}": weight.clone() for name, weight in predictor.state_dict().items()}
    experts = "mtp.layers.0.mlp.experts"
    if f"{experts}.down_proj" in tensors and not stacks_experts:
        stacks = (*tensors.pop(f"{experts}.gate_up_proj").chunk(2, 1), tensors.pop(f"{experts}.down_proj"))
        for projection, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{experts}.{index}.{projection}_proj.weight": each.clone() for index, each in enumerate(stack)}
    edit_tensors(folder / "model.safetensors", lambda others: others | tensors)
    edit_json(folder / "config.json", mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
    return Reference(model, predictor)


def guess_logits(infer_engine, token_ids, guessed_ids):
    """As `Reference.guesses`. The model first computes all the tokens but the last, in chunks."""
    blocks, last = range(-(-(len(token_ids) + len(guessed_ids)) // 16)), len(token_ids) - 1
    for start in range(0, last, 37):
        infer_engine.forward(step_inputs([(token_ids[start : min(start + 37, last)], start, blocks)]))
    chunks = [([token_id], position, blocks) for position, token_id in enumerate([token_ids[-1], *guessed_ids], last)]
    return np.vstack([infer_engine.forward(step_inputs([chunk], for_predictor=True)) for chunk in chunks])
