"""Draws `compare`'s results as an SVG: a row for each workload, a column for each weight format."""

from html import escape
from typing import Any

_COLOURS = {"Treadle": "#2563eb", "llama.cpp": "#6b7280", "OpenVINO": "#c4c9d1"}
# All lengths are in pixels.
_LEFT, _TOP, _ROW, _BAR = 76, 68, 58, 15
_TOTAL_COLUMN_WIDTH, _MIN_COLUMN_WIDTH, _RATE_LABEL_WIDTH = 768, 256, 86


def _text(x: float, y: float, content: str, bold: bool = False) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{600 if bold else 400}">{escape(content)}</text>'


def _box(x: float, y: float, width: float, label: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{_BAR - 2}" fill="{_COLOURS[label]}"/>'


def draw_chart(title: str, results: list[dict[str, Any]]) -> str:
    formats, workloads = (list(dict.fromkeys(result[key] for result in results)) for key in ("format", "workload"))
    column = max(_MIN_COLUMN_WIDTH, _TOTAL_COLUMN_WIDTH // len(formats))
    width, height = _LEFT + len(formats) * column, _TOP + len(workloads) * _ROW
    shapes = [_text(12, 24, title, bold=True)]
    for index, label in enumerate(_COLOURS):
        x = width - 300 + 98 * index
        shapes += [_box(x, 13, 13, label), _text(x + 18, 24, label)]
    shapes += [_text(_LEFT + index * column, _TOP - 10, name, bold=True) for index, name in enumerate(formats)]
    shapes += [_text(12, _TOP + index * _ROW + 11, name, bold=True) for index, name in enumerate(workloads)]
    for result in results:
        x, y = _LEFT + formats.index(result["format"]) * column, _TOP + workloads.index(result["workload"]) * _ROW
        # The bars of a row share one scale.
        fastest = max(max(other["tok_s"].values()) for other in results if other["workload"] == result["workload"])
        for index, (label, rate) in enumerate(result["tok_s"].items()):
            length, top = (column - _RATE_LABEL_WIDTH) * rate / fastest, y + index * _BAR
            shapes += [_box(x, top, length, label), _text(x + length + 5, top + 11, f"{rate:.0f}")]
    style = 'font-family="system-ui, sans-serif" font-size="12.5" fill="#111827"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {style}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
