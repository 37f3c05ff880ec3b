"""Parses XML label files, in whatever encoding they declare. libxml2 bounds their entities, and opens no other file."""

import re
from typing import Any

from lxml import etree

from .sniffing import read_head

Element = Any  # of lxml

_COMMENT = re.compile(r"(?s)<!--.*?(-->|$)")
_START_TAG = re.compile(r"<([A-Za-z_][\w.:-]*)")
_PARSER = etree.XMLParser(
    resolve_entities="internal", load_dtd=False, no_network=True, remove_comments=True, remove_pis=True
)


def read_xml(path: str, root_tag: str) -> Element | None:
    """Returns a file's root element, or None if that has another tag. Raises ValueError if the file is damaged."""
    head, data = read_head(path)
    first_tag = _START_TAG.search(_COMMENT.sub("", head))
    if not first_tag or first_tag[1] != root_tag:
        return None
    if data is None:
        with open(path, "rb") as file:
            data = file.read()
    try:
        root = etree.fromstring(data.lstrip(), _PARSER)
    except etree.XMLSyntaxError as error:
        raise ValueError(f"{path} cannot be read as XML: {error.msg}") from error
    if root.tag != root_tag:  # it has a namespace, which says nothing here
        for node in root.iter(etree.Element):
            node.tag = etree.QName(node).localname
    return root


def child_texts(node: Element | None) -> dict[str, str]:
    """Returns the text of each child by its tag. This is several times quicker than a search for each."""
    return {} if node is None else {child.tag: (child.text or "").strip() for child in node}
