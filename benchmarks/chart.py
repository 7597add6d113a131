"""Draw the JSON of `python -m benchmarks` as bars: `python -m benchmarks.chart IN.json OUT.svg`."""

import json
import sys
from html import escape
from pathlib import Path
from typing import Any

_LABELS, _BARS, _MARGIN, _ROW, _TOP = 250, 460, 60, 26, 44


def draw(results: dict[str, Any]) -> str:
    peers = [peer for peer in results["peers"] if peer["status"] == "ok"]
    peers.sort(key=lambda peer: (peer["memory"] == "pinned", -peer["median"]))
    ceiling = results["ceiling"]["median"]
    scale = _BARS / max(ceiling, *(peer["median"] for peer in peers))
    width, height = _LABELS + _BARS + _MARGIN, _TOP + _ROW * len(peers) + 12
    limit = _LABELS + ceiling * scale
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="13" fill="#1c2330">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        f'<text x="12" y="24" font-weight="bold">y = 2x, GB/s, {escape(results["card"])}</text>',
        f'<text x="{limit:.0f}" y="24" text-anchor="end">duplex ceiling, {ceiling:.1f}</text>',
    ]
    for row, peer in enumerate(peers):
        y, length = _TOP + _ROW * row, peer["median"] * scale
        colour = "#0072b2" if peer["name"].startswith("gapless") else "#a8b0bd"
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(peer["name"])}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{length:.0f}" height="19" fill="{colour}"/>',
            f'<text x="{width - 12}" y="{y + 14}" text-anchor="end">{peer["median"]:.1f}</text>',
        ]
    parts.append(f'<path d="M{limit:.0f} 30V{height - 8}" stroke="#1c2330" stroke-dasharray="4"/>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.write_text(draw(json.loads(source.read_text())))
