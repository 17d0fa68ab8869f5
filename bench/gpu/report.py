"""Each figure against its target."""

from bench.figures import KIB, Row
from kvcached.connectors._shared.pages import MIN_DMA_RUN_BYTES

# A block may be left to compute, so a hit is not quite all of a prompt.
_WHOLE_HIT = 0.95


def judge(figure: dict, earlier: list[dict]) -> list[Row | str]:
    """A `Row` for what has a target and can be compared, and a plain line for the rest."""
    kind = figure["kind"]
    if kind == "shape":
        return _shape(figure, load_share=0.9)
    if kind == "packed shape":
        return _shape(figure, load_share=1.15)
    if kind == "capacity":
        ratio = figure["ratio"]
        return [Row("Tokens in the same RAM", f"{ratio:.3f} times", "1.28 times", ratio >= 1.28)]
    if kind == "page":
        rates = ", ".join(f"{each} {_rate(figure, each)}" for each in ("load", "save"))
        return [f"Pages of {figure['width'] // KIB} KiB by {figure['way']}: {rates}"]
    if kind == "steps":
        return [_steps(figure)]
    if kind == "restart":
        return [_restart(figure)]
    return [_against_baseline(figure, earlier)]


def _rate(figure: dict, name: str) -> str:
    bus = figure["bus"]["load" if name == "load" else "save"]
    return f"{figure[name] / 1e9:.1f} GB/s, {figure[name] / bus:.0%} of {bus / 1e9:.1f}"


def _shape(figure: dict, load_share: float) -> list[Row | str]:
    what = f"{figure['shape']}, {figure['tokens']} tokens, by {figure['way']}"
    save = f"{_rate(figure, 'save')} (until the pages are free: {_rate(figure, 'free')})"
    return [
        Row(
            f"{name.title()}, {what}",
            text,
            f"{share:.0%} of the bus",
            figure[name] >= share * figure["bus"][name],
        )
        for name, text, share in (("load", _rate(figure, "load"), load_share), ("save", save, 0.8))
    ]


def _steps(figure: dict) -> Row | str:
    width, way, longer = figure["width"], figure["way"], figure["beside"] / figure["alone"] - 1
    what = f"Decode steps beside loads of {width // KIB} KiB pages by {way}"
    text = f"{longer:+.1%} on {1e3 * figure['alone']:.2f} ms, at {figure['rate'] / 1e9:.1f} GB/s"
    if way == ("kernel" if width >= MIN_DMA_RUN_BYTES else "dma"):
        return f"{what}, which is not the default: {text}"
    return Row(what, text, "at most 5% longer", longer <= 0.05)


def _restart(figure: dict) -> Row:
    failed, longer, cached = figure["failed"], figure["longer"], figure["cached"]
    return Row(
        "kill -9 and restart under the documents",
        f"{failed} failed, longest step {1e3 * longer:+.0f} ms, then {cached:.0%} cached",
        "no failed request, no step over 100 ms longer, and hits resume",
        not failed and longer <= 0.1 and cached >= _WHOLE_HIT,
    )


def _against_baseline(figure: dict, earlier: list[dict]) -> Row | str:
    kind, section, tokens = figure["kind"], figure["section"], figure.get("tokens")
    what = {
        "first token": f"First token on a RAM hit of {tokens} tokens",
        "all hits": "A batch that hits in RAM",
        "no reuse": "A batch with no reuse",
        "documents": "Mean first token in the second round of long documents",
    }[kind]
    text, is_right = f"{1e3 * figure['seconds']:.1f} ms", figure["cached"] >= _WHOLE_HIT
    if section != "vllm-none":
        text += f", {figure['cached']:.0%} {'saved' if kind == 'no reuse' else 'cached'}"
    if kind == "first token":
        text += f", {'the same' if figure['is_same'] else 'OTHER'} tokens"
        text += f" (cold: {1e3 * figure['cold']:.0f} ms)"
        is_right &= figure["is_same"]
    if section not in ("vllm-ours", "vllm-packed"):
        return f"{what}: {text}"
    other, allowed, target = "vllm-native", 1.0, "no later than with vLLM's own connector"
    if kind == "no reuse":
        other, allowed, target = "vllm-none", 1.02, "within 2% of no connector"
    for each in earlier:
        if (each["section"], each["kind"], each.get("tokens")) == (other, kind, tokens):
            is_met = is_right and figure["seconds"] <= allowed * each["seconds"]
            return Row(what, text, f"{target}, {1e3 * each['seconds']:.1f} ms", is_met)
    if not is_right:
        return Row(what, text, "whole hits with the same tokens", False)
    return f"{what}: {text} [not judged without {other}; target: {target}]"
