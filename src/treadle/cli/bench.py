"""`treadle bench`"""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from treadle.api.loading import load_request_for
from treadle.bench.divergence import MAX_WINDOWS, WINDOW, cut_windows, kl_divergence, perplexity
from treadle.bench.embedding import EMBED, embed_texts, random_prompts
from treadle.bench.local import LocalEngine
from treadle.bench.remote import RemoteServer
from treadle.bench.workloads import WORKLOADS, Measurement, Take, token_source, warm_up
from treadle.cli.model_kind import kind_of
from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.text.loading import load_tokenizer

_ACCURACIES = {"kl": "KL divergence from float32", "perplexity": "Perplexity"}
_NAMES = [*WORKLOADS, EMBED, *_ACCURACIES]
_DEFAULT = ",".join([*WORKLOADS, "kl"])


def bench(
    args: EngineArgs,
    only: Annotated[
        str, typer.Option(help="What to measure, with commas between. A pooling model runs embed.")
    ] = _DEFAULT,
    repeat: Annotated[int, typer.Option(min=1, help="Runs of each workload; the median is printed.")] = 3,
    text: Annotated[
        Path | None, typer.Option(help="Take prompts from this file, and measure kl or perplexity on it.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Also print where the time went.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
    base_url: Annotated[
        str | None, typer.Option(help="Measure this server; MODEL then gives only the tokenizer.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="TREADLE_API_KEY", help="That server's key.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="Of the workloads' requests.")] = 0,
    window: Annotated[int, typer.Option(min=4, help="Tokens in a window of kl and perplexity.")] = WINDOW,
    max_windows: Annotated[int, typer.Option(min=1, help="The most windows to take from the text.")] = MAX_WINDOWS,
    reference_dir: Annotated[
        Path | None, typer.Option(help="Keep the float32 logits of kl in this folder, and reuse those that it has.")
    ] = None,
) -> None:
    """Measure speed, and the accuracy of a weight format."""
    names = _chosen(only, args, is_remote=base_url is not None)
    can_measure_accuracy = text is not None and base_url is None
    if (set(names) <= set(_ACCURACIES) and not can_measure_accuracy) or (profile and base_url):
        raise ConfigError("kl and perplexity need --text, and neither they nor --profile can go with --base-url")
    corpus = text.read_text(encoding="utf-8-sig", errors="replace") if text else ""
    if EMBED in names:
        _report(EMBED, _measure_pooling(args, corpus if text else None, repeat, profile), profile, as_json)
        return
    tokenizer = load_tokenizer(args)
    text_ids = tokenizer.encode(corpus, add_special_tokens=False)
    if timed := [name for name in names if name in WORKLOADS]:
        target = RemoteServer(base_url, api_key) if base_url else LocalEngine(args, with_peaks=profile)
        take = token_source(text_ids, tokenizer.vocab_size)
        for name, runs in _measure(target, timed, repeat, take, temperature):
            _report(name, runs, profile, as_json)
        del target
    for name, label in _ACCURACIES.items():
        if name in names and can_measure_accuracy:
            windows = cut_windows(text_ids, window, max_windows)
            figure = kl_divergence(args, windows, reference_dir) if name == "kl" else perplexity(args, windows)
            print(f"{name}: over the second half of {len(windows)} x {window} tokens", file=sys.stderr)
            print(json.dumps({name: figure}) if as_json else f"{label}: {figure:.5f}")


def _chosen(only: str, args: EngineArgs, is_remote: bool) -> list[str]:
    """The names to measure: `embed` alone for a pooling model, and any of the others for one that generates."""
    names = only.split(",")
    if unknown := set(names) - set(_NAMES):
        raise ConfigError(f"--only has {min(unknown)!r}; choose from {', '.join(_NAMES)}")
    if is_remote or kind_of(load_request_for(args)) == "generate":
        if EMBED in names:
            raise ConfigError(f"{EMBED} needs a model that embeds or classifies, and cannot go with --base-url")
        return names
    if only != _DEFAULT and (others := set(names) - {EMBED}):
        raise ConfigError(f"{min(others)} needs a model that generates text; the workload for {args.model} is {EMBED}")
    return [EMBED]


def _measure_pooling(args: EngineArgs, corpus: str | None, repeat: int, with_peaks: bool) -> list[Measurement]:
    texts = None if corpus is None else embed_texts(corpus)
    target = LocalEngine(args, with_peaks)
    prompts = texts or random_prompts(target.engine.front_end.model.vocab_size)
    # The first run warms the engine up.
    target.pool(prompts[:8])
    return [target.pool(prompts) for _ in range(repeat)]


def _measure(
    target: LocalEngine | RemoteServer, names: list[str], repeat: int, take: Take, temperature: float
) -> Iterator[tuple[str, list[Measurement]]]:
    target.run(warm_up(take))
    for name in names:
        workloads = [replace(WORKLOADS[name](take), temperature=temperature) for _ in range(repeat)]
        if target.max_model_len and workloads[0].longest > target.max_model_len:
            print(f"{name}: skipped, as it needs a context of {workloads[0].longest} tokens", file=sys.stderr)
        else:
            yield name, list(map(target.run, workloads))


def _report(name: str, runs: list[Measurement], with_profile: bool, as_json: bool) -> None:
    figures = _figures(runs, with_profile)
    print(json.dumps({"workload": name, **figures}) if as_json else _format(name, figures), flush=True)


def _figures(runs: list[Measurement], with_profile: bool) -> dict[str, Any]:
    median = sorted(runs, key=lambda run: run.tokens_per_second)[len(runs) // 2]
    figures: dict[str, Any] = {"tok_s": round(median.tokens_per_second, 1)}
    if median.weight_bytes_per_second:
        figures["gb_s"] = round(median.weight_bytes_per_second / 1e9, 1)
    for name, samples in (
        ("first_token_ms", median.first_token_seconds),
        ("between_tokens_ms", median.between_token_seconds),
    ):
        if samples:
            figures[name] = {f"p{rank}": round(1e3 * float(np.percentile(samples, rank)), 1) for rank in (50, 90, 99)}
    if with_profile:
        figures["profile"] = {kind: round(seconds / median.seconds, 4) for kind, seconds in median.profile.items()}
        figures["reached_and_peak"] = {unit: [round(rate, 1) for rate in pair] for unit, pair in median.peaks.items()}
    return figures


def _format(name: str, figures: dict[str, Any]) -> str:
    line = f"{name:8}{figures['tok_s']:9.1f} tokens/s"
    if "gb_s" in figures:
        line += f"{figures['gb_s']:7.1f} GB/s"
    for key, label in (("first_token_ms", "first token"), ("between_tokens_ms", "between tokens")):
        if key in figures:
            line += f"   {label} p50/p90/p99 {'/'.join(f'{value:.0f}' for value in figures[key].values())} ms"
    if "profile" in figures:
        line += "\n" + " " * 10 + ", ".join(f"{kind} {share:.1%}" for kind, share in figures["profile"].items())
    if peaks := figures.get("reached_and_peak", {}).items():
        line += (
            "\n" + " " * 10 + ", ".join(f"{rate} of {peak} {unit} ({rate / peak:.0%})" for unit, (rate, peak) in peaks)
        )
    return line
