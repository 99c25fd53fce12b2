"""The form that each causal architecture of transformers is given, and an independent test of that verdict.

    python benchmarks/architectures.py [NAME ...] [--verbose]

Each architecture is built tiny, with random weights, in float32 on a CPU. The package says whether it can take trees,
packs and padded rows. Each form that it allows is then run through the package's batches, guard and loss, and the loss
and gradients are compared with those of the examples run one by one. A model that it refuses must see later tokens.

Windows, chunks and other lengths are shrunk, so that examples of 45 tokens pass them all. An architecture with any but
a sliding window is run again with those as released, on examples of up to 600 tokens, or 2,100 for sparse attention.
The counts are of the later run, and a wrong verdict in either counts as wrong. The script fails if any is wrong.
"""

import argparse
import copy
import gc
import multiprocessing
import re
import resource
import sys
import warnings
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nemo_sft import PackingLeakError, use_packed_attention
from nemo_sft.batching.layouts import HuggingFaceLayout, TreeLayout
from nemo_sft.core.examples import Example, Examples
from nemo_sft.modeling.isolation import IsolationGuard, most_tokens_together, why_no_packs, why_no_trees
from nemo_sft.modeling.loss import batch_loss

SECONDS, BYTES, MOST_WEIGHTS = 240, 16 * 2**30, 30_000_000
# Of the loss, and of all the gradients as one vector.
TOLERANCE = 1e-3
VOCABULARY = 128
VERDICTS = ("trees", "packs", "padded", "refused", "wrong", "not buildable")
# Multimodal checkpoints that people train on text, with their towers.
MULTIMODAL = ["gemma3", "gemma4", "mistral3", "qwen3_5", "qwen2_5_vl"]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}
# Settings of released checkpoints that no default configuration has. These are tested, and not counted.
VARIANTS = {
    "llama+dynamic": {"max_position_embeddings": 32, "rope": {"rope_type": "dynamic", "factor": 4.0}},
    "phi3+longrope": {"original_max_position_embeddings": 32, "max_position_embeddings": 128, "rope": LONGROPE},
    "phimoe+mscale": {
        "rope": LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.4, "original_max_position_embeddings": 32}
    },
    "minimax_m3_vl_text+sparse": {"layer_types": ["indexed_attention"] * 2, "index_n_heads": 2},
    "falcon+alibi": {"alibi": True},
    "bert+decoder": {"is_decoder": True},
    "roberta+decoder": {"is_decoder": True},
    "deepseek_v4+hca": {"layer_types": ["heavily_compressed_attention"] * 2, "num_hidden_layers": 2},
}

# The first pattern that matches a setting's whole name gives its new value, if that is smaller.
SIZES = {
    r".*vocab.*": VOCABULARY,
    r"index_n_heads|index(er)?_(num|n)_heads": 16,  # With few, scores tie at zero, and the choice among them is free.
    r"(.*_)?(num_key_value_heads|num_kv_heads|n_kv_heads|kv_n_heads|num_query_groups)": 2,
    r"(.*_)?(attention_heads|n_heads?|num_heads|num_(key|value)_heads)": 4,
    r"(.*_)?(qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r"(.*_)?(head_dim|head_size|d_head|dim_head|kv_channels|d_kv)": 16,
    r"hidden_size_per_layer_input|.*lora_rank|.*_rank|.*latent_(size|dim)": 16,
    r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|emb_dim|embed_dim|embedding_(size|dim)|lru_width|proj_dim)": 64,
    r".*(intermediate_size|intermediate_dim|ffn_dim|d_inner|n_inner|dim_ff|d_ff|dff|feed_forward_size|mlp_dim).*": 32,
    r".*(experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|moe_top_k|experts_top_k)|top_k": 2,
    r"(.*_)?(n_groups?|num_groups|topk_group|o_groups|num_expert_group|first_k_dense_replace|num_dense_layers)": 1,
    r"(?!.*shared).*(_experts|expert_num)": 4,
    r".*(d_state|state_size)": 8,
    r".*sliding_window(_size)?|window_size|attention_window.*|local_attention": 12,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
}
LENGTHS = {
    r"keep_window_size|rel_extent": 12,
    r"(.*_)?(chunk_size|chunk_length|block_size|pool_size)|heavily_compressed_attention": 8,
    r"index(er)?_(topk|budget)|floor_scale|log_scaling_n_floor": 16,
    r"index_topk_blocks|.*num_(sink|local)_tokens": 2,
}
DEPTH = r"num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|depth|num_blocks"
NOISE = r".*(dropout|pdrop|layerdrop|jitter|drop_path).*"
MIXER = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128, "mamba_num_heads": 8, "mamba_head_dim": 16}
UNSET = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}
INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
INDEXER |= {"indexer_compress_ratio": 4}
TWICE_AS_WIDE = {"attention_hidden_size": 128, "attention_head_dim": 32}
# What the patterns cannot know, mostly sizes that must agree.
MENDS = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 32}},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, **TWICE_AS_WIDE},
    "zamba2": {**TWICE_AS_WIDE, "n_mamba_heads": 8, "mamba_headdim": 16},
    "qwen2_5_vl": {"text_config": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}},
    "kolibri1_1": {"index_compression": 4, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "mamba2": {"num_heads": 8},
}


class NotBuildable(Exception):
    pass


def shrunk(settings, layers, short, met):
    """A configuration's settings, made tiny. `layers` is None to keep them all. `met` collects the lengths."""
    small = {}
    depth = next((settings[key] for key in settings if re.fullmatch(DEPTH, key) and type(settings[key]) is int), None)
    lists = [value for value in settings.values() if isinstance(value, list | tuple) and len(value) == depth]
    kinds = [[each[index] for each in lists if isinstance(each[index], str)] for index in range(depth or 0)]
    kept = depth if layers is None or not depth else min(depth, max(layers, max(map(kinds.index, kinds)) + 1))

    def new(key, value):
        if isinstance(value, dict):
            if key == "per_layer_config":
                return {number: new("", each) for number, each in value.items() if int(number) < kept}
            return shrunk(value, layers, short, met) if all(isinstance(name, str) for name in value) else value
        if isinstance(value, list | tuple):
            if key.endswith("mrope_section"):
                return [2, 3, 3] if settings.get("partial_rotary_factor", 1) == 1 else value
            if len(value) == depth:
                value = value[:kept]
            elif re.search(r"layer(s|_ids|_indices|_idxs?)$", key) and all(type(each) is int for each in value):
                return [each for each in value if kept is None or each < kept]
            return [new(key, each) for each in value]
        if isinstance(value, float) and re.fullmatch(NOISE, key):
            return 0.0
        if value is None:
            return UNSET.get(key)
        if type(value) is not int:
            return value
        if re.fullmatch(DEPTH, key):
            return min(value, kept)
        if re.fullmatch(r".*(token_id|token_index)", key):
            return 0 if key.startswith("pad") else 1 + value % 7
        for pattern, length in LENGTHS.items():
            if re.fullmatch(pattern, key) and value > length:
                met.append(value)
                return length if short else value
        return next((min(size, value) for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), value)

    for key, value in settings.items():
        small[key] = MIXER[key] if key in MIXER and value is not None else new(key, value)
    heads, grouped = settings.get("num_attention_heads"), settings.get("num_key_value_heads")
    if type(heads) is int and (heads == grouped or (grouped and "kv_lora_rank" in settings)):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if settings.get("qk_rope_head_dim") and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def build(name, short):
    """The tiny model, and the lengths in its released configuration. A few layers are tried first, and then all."""
    kind, errors = name.partition("+")[0], []
    auto = AutoModelForImageTextToText if kind in MULTIMODAL else AutoModelForCausalLM
    for layers in (2, 4, None):
        try:
            released, met = AutoConfig.for_model(kind), []
            settings = shrunk(released.to_dict(), layers, short, met)
            for key, value in {**MENDS.get(kind, {}), **VARIANTS.get(name, {})}.items():
                if key == "rope":
                    key = "rope_parameters" if "rope_parameters" in settings else "rope_scaling"
                settings[key] = {**(settings.get(key) or {}), **value} if isinstance(value, dict) else value
            config = type(released).from_dict(settings)
            with torch.device("meta"):
                weights = auto.from_config(copy.deepcopy(config)).num_parameters()
            if weights > MOST_WEIGHTS:
                raise NotBuildable(f"it still has {weights:,} weights")
            torch.manual_seed(0)
            model = randomised(auto.from_config(config).float())
            one_by_one(model, make_examples(45)[1:2])
            return model, met
        except Exception as error:
            errors.append(error)
    raise NotBuildable(brief(errors[0])) from errors[0]


@torch.no_grad()
def randomised(model):
    """Weights at which every layer matters, including those that start at zero. A model that samples is evaluated."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for weight in model.parameters():
        if weight.is_floating_point() and weight.ndim > 1:
            weight.normal_(std=0.2 if id(weight) in embeddings else max(weight.shape[-1], 16) ** -0.5)
        elif weight.is_floating_point():
            weight += 0.1 * torch.randn_like(weight) * weight.where(weight != 0, 1)
    with suppress(Exception):
        ids = torch.arange(10, 37)[None]
        if torch.equal(*(model.train()(input_ids=ids, use_cache=False).logits for _ in range(2))):
            return model
    return model.eval()


def make_examples(longest):
    """Uneven examples, some of which share a start. Each trains its last two thirds."""
    random = np.random.default_rng(0)
    lengths = [max(int(longest * share), 3) for share in (0.16, 1, 0.42, 0.29, 0.67, 0.07)]
    lengths = [length if length == longest else min(length, 100 + length % 50) for length in lengths]
    ids = [random.integers(10, VOCABULARY, length) for length in lengths]
    for branch, trunk, shared in ((2, 1, lengths[2] // 2), (4, 3, min(lengths[3:5]) - 2)):
        ids[branch][:shared] = ids[trunk][:shared]
    return [Example(each, np.arange(len(each)) >= len(each) // 3 + 1) for each in ids]


def outcome(model, losses):
    """The summed loss, and its gradients as one vector."""
    model.zero_grad()
    total = 0.0
    for loss in losses:
        loss.backward()
        total += loss.item()
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    gradient = torch.cat([each.flatten() for each in gradients])
    if not (np.isfinite(total) and gradient.isfinite().all()):
        raise ValueError("The loss or a gradient is not finite.")
    return total, gradient


def one_by_one(model, examples):
    """The reference, which uses nothing of the package."""

    def loss(example):
        ids, trained = torch.from_numpy(example.ids), torch.from_numpy(example.trained)[1:]
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits[trained], ids[1:][trained], reduction="sum")

    return outcome(model, map(loss, examples))


def error_in(model, batches, reference, guard):
    def loss(batch):
        guard(model, batch)
        return batch_loss(model, batch).cross_entropy

    total, gradient = outcome(model, map(loss, batches))
    return max(abs(total / reference[0] - 1), float((gradient - reference[1]).norm() / reference[1].norm()))


@torch.no_grad()
def sees_later_tokens(model, example):
    ids = torch.from_numpy(example.ids)[None]
    half = ids.shape[1] // 2
    changed = torch.cat([ids[:, :half], ids[:, half:].flip(1)], 1)
    first, second = (model(input_ids=each, use_cache=False).logits[0, :half] for each in (ids, changed))
    return (first - second).norm() > 1e-5 * first.norm()


def judge(model, longest):
    """The verdict, and a note on it."""
    # Long examples make one row, to save time. The longest is in the middle of it.
    examples = make_examples(longest)[: 6 if longest < 100 else 3]
    joined, rows = Examples.join(examples), list(range(0, len(examples) + 1, 3))
    width = sum(len(each.ids) for each in examples[:3])
    try:
        together = most_tokens_together(model)
    except PackingLeakError as error:
        return "refused" if sees_later_tokens(model, examples[1]) else "wrong", brief(error)
    no_trees, no_packs = why_no_trees(model, width, longest), why_no_packs(model, width, longest)
    reference, layout = one_by_one(model, examples), HuggingFaceLayout(0)
    fitting = [each for each in examples if together is None or len(each.ids) <= together[0]]
    groups = [[each] for each in examples if together and len(each.ids) > together[0]]
    groups += filter(None, [fitting] if longest < 1000 else [fitting[:2], fitting[2:]])
    forms = {"padded": [layout.padded(Examples.join(group)) for group in groups]}
    packs = [layout.packed(joined, rows, width)]
    if no_packs and why_no_packs(model, width, longest, one_row=True) is None:
        no_packs, packs = (
            None,
            [layout.packed(Examples.join(examples[row : row + 3]), [0, 3], width) for row in rows[:-1]],
        )
    if no_packs is None:
        forms["packs"] = packs
    else:
        no_packs = why_no_packs(model, width, longest, packed_attention=True)
    if no_packs is None:
        forms["packs with packed attention"] = packs
    if no_trees is None:
        forms["trees"] = [TreeLayout(0).packed(joined, rows, width)]
    worst = 0.0
    for form, batches in forms.items():
        if form == "packs with packed attention" and not use_packed_attention(model):
            continue
        try:
            worst = max(worst, error := error_in(model, batches, reference, IsolationGuard()))
        except Exception as failure:
            return "wrong", f"{form} were allowed, and fail: {brief(failure)}"
        if error > TOLERANCE:
            return "wrong", f"{form} were allowed, and are {error:.2%} off"
    note = f"within {worst:.0e}" + "".join(f"; {cause[:110]}" for cause in [no_packs or no_trees] if cause)
    if together:
        note += f"; alone beyond {together[0]} tokens: {together[1][:110]}"
    if no_packs is not None and longest < 100:
        with suppress(Exception):
            if error_in(model, packs, reference, lambda *_: None) <= TOLERANCE:
                note += "; these packs would have been exact"
    return "trees" if no_trees is None else "packs" if no_packs is None else "padded", " ".join(note.split())


def examine(name):
    model, lengths = build(name, short=True)
    verdict, note = judge(model, 45)
    if verdict == "wrong" or not lengths:
        return verdict, note
    model, _ = build(name, short=False)
    # Right padding comes after an example, so the longest examples are for the models that share a row or have a limit.
    far = any(600 <= each < 2100 for each in lengths) and (verdict != "padded" or "alone beyond" in note)
    longest = 2100 if far else 600
    released, released_note = judge(model, longest)
    return released, f"{released_note} ({longest} tokens; shrunk: {verdict if verdict != released else 'the same'})"


def brief(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:170]


def in_a_child(name, verbose):
    def work():
        resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
        try:
            sender.send(examine(name))
        except Exception as error:
            sender.send(("not buildable", str(error)) if isinstance(error, NotBuildable) else ("wrong", brief(error)))
            if verbose:
                raise

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return "wrong", "the process ran out of time or memory, so nothing was shown"
    finally:
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types; by default, all")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    # What is imported here, no child imports again.
    examine("llama")
    gc.freeze()
    found = defaultdict(list)
    for name in arguments.names or [*sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL}), *VARIANTS]:
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        verdict, note = in_a_child(name, arguments.verbose)
        seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before
        print(f"{name:28}{verdict:14}{seconds:3.0f} s  {note}", flush=True)
        if name not in VARIANTS or verdict == "wrong":
            found[verdict].append(name)
    print(f"\ntransformers {transformers.__version__}, torch {torch.__version__}")
    for verdict in VERDICTS:
        print(f"{verdict}: {len(found[verdict])}", *found[verdict])
    sys.exit(bool(found["wrong"]))


if __name__ == "__main__":
    main()
