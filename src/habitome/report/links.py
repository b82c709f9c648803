"""A filled page's contents list and links.

Users' text is escaped by then, so every tag is a template's own.
"""

import re
from collections.abc import Collection

_CONTENTS = '<nav id="contents" aria-label="Contents"></nav>'
_HEADING = re.compile(r'<h2(?: id="([^"]+)")?>(.*?)</h2>', re.DOTALL)
_FILE_LINK = re.compile(r'<a href="([\w./-]+)(?:#[^"]*)?">(.*?)</a>', re.DOTALL)


def with_contents(page: str) -> str:
    """Give each section an id, and list them all."""
    entries: list[str] = []

    def listed(heading: re.Match[str]) -> str:
        name, title = heading[1] or f"section-{len(entries) + 1}", heading[2]
        entries.append(f'<li><a href="#{name}">{title}</a></li>')
        return f'<h2 id="{name}">{title}</h2>'

    page = _HEADING.sub(listed, page)
    return page.replace(_CONTENTS, _CONTENTS.replace("><", f"><ol>{''.join(entries)}</ol><"), 1)


def without_dead_links(page: str, files: Collection[str]) -> str:
    """A link to anything but one of the `files` becomes plain text.

    >>> without_dead_links('<a href="a.csv">A</a> <a href="b.csv">B</a>', {"a.csv"})
    '<a href="a.csv">A</a> B'
    """
    return _FILE_LINK.sub(lambda link: link[0] if link[1] in files else link[2], page)
