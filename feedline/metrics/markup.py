"""The frame, style and escaping that feedline's HTML pages share. A page has no script and nothing to fetch."""

from collections.abc import Collection, Iterable, Sequence
from html import escape

from feedline.utils.formatting import printable

_STYLE = """
:root { color-scheme: light dark; }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 50rem; margin: 2rem auto; padding: 0 1rem; }
header { border-left: .4rem solid #888; padding: .1rem 1rem; background: #8881; }
header.input-bound { border-color: #d55e00; } header.compute-bound { border-color: #009e73; }
h1 { margin: .5rem 0 0; } h2 { margin-top: 2.5rem; border-bottom: 1px solid #8885; } h3 { margin: 1.8rem 0 .2rem; }
h2, h3, p, td { overflow-wrap: anywhere; }
.note, .legend { margin: .2rem 0; font-size: .9rem; opacity: .8; }
.legend span { margin-right: 1rem; }
.legend i { display: inline-block; width: 1rem; height: .25rem; margin: .2rem .4rem; }
svg { width: 100%; } svg text { font-size: 12px; fill: currentColor; }
.grid { stroke: #8884; } .line { fill: none; stroke-width: 1.8; }
table { width: 100%; border-collapse: collapse; }
th, td { padding: .25rem .6rem .25rem 0; text-align: left; vertical-align: top; }
th[scope=row] { width: 6rem; font-weight: normal; } .number, .short { white-space: nowrap; }
.number { text-align: right; width: 9rem; }
.bar i { display: block; height: 1rem; margin-top: .25rem; min-width: 1px; background: #0072b2; }
.rows tr + tr { border-top: 1px solid #8883; } .rows ul { margin: 0; padding: 0; list-style: none; font-size: .9rem; }
.rows { table-layout: fixed; } .rows th:not(:last-child) { width: 5rem; }
.rows li { overflow: hidden; white-space: nowrap; text-overflow: ellipsis; }
.columns tr + tr { border-top: 1px solid #8883; } .columns .number { width: auto; } .columns .bar { width: 25%; }
.columns .marked { background: #d55e0022; font-weight: bold; }
"""
HEADINGS = {"input-bound": "The model waits for its input", "compute-bound": "The input keeps up"}
_NUMBER = ' class="number"'
_MARKED = ' class="marked"'


def page(name: str, verdict: str, heading: str, summary: Iterable[str], body: str) -> str:
    """`summary`, the paragraphs under the heading, and `body` are HTML."""
    paragraphs = "".join(f"<p>{each}</p>" for each in summary)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{text(name)}: {text(verdict)}</title><style>{_STYLE}</style>"
        f'<header class="{text(verdict)}"><h1>{text(heading)}</h1>{paragraphs}</header>{body}</html>\n'
    )


def text(content: str) -> str:
    return escape(printable(content))


def prose(content: str) -> str:
    """Text in which backticks mark code."""
    pieces = text(content).split("`")
    return "".join(f"<code>{piece}</code>" if number % 2 else piece for number, piece in enumerate(pieces))


def note(content: str) -> str:
    return f'<p class="note">{text(content)}</p>'


def bar(fraction: float) -> str:
    """A table's cell."""
    return f'<td class="bar"><i style="width:{min(max(fraction, 0), 1):.1%}"></i></td>'


def columns(header: Sequence[str], rows: Iterable[Sequence[str | float]], marked: Collection[int] = ()) -> str:
    """A table whose first column is aligned left, the others right. A number is a fraction, and is drawn as a bar."""

    def cells(row: Sequence[str | float], tag: str) -> str:
        return "".join(
            f"<{tag}{_NUMBER if column else ''}>{text(cell)}</{tag}>" if isinstance(cell, str) else bar(cell)
            for column, cell in enumerate(row)
        )

    body = "".join(f"<tr{_MARKED if n in marked else ''}>{cells(row, 'td')}</tr>" for n, row in enumerate(rows))
    return f'<table class="columns"><tr>{cells(header, "th")}</tr>{body}</table>'
