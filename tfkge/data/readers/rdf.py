"""Reads RDF files through pyoxigraph, and rdflib graphs."""

import codecs
import collections
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfkge.data.notices import format_count
from tfkge.data.readers.sources import File
from tfkge.data.readers.table import ReadContext, TextTable, make_triple_table
from tfkge.utils.errors import Message, UserError, import_extra

MAX_JSON_DEPTH = 100  # the JSON-LD parser's memory is quadratic in the depth
# Relative IRIs resolve against this base and are then restored, so labels do not depend on a path.
_BASE_DEPTH = 16
_BASE, _RELATIVE = "relative:/" + "~/" * _BASE_DEPTH, re.compile("relative:(/(~/)+)?")
_BLANK_NODE = re.compile(r"(?<!\S)_:\S+")
_ON_PROPERTY = "http://www.w3.org/2002/07/owl#onProperty"
_WARNINGS = {
    "literal": "Dropped {} with a literal object from {}. {keep_literals=true} keeps them.",
    "formula": "Dropped {} of N3 formulas and rules from {}, as they are not asserted.",
    "restriction": "{} in {} declare OWL restrictions, which are read as blank nodes. To learn "
    "them as direct facts, convert each `A subClassOf (p some B)` to the triple `A p B`.",
}


@contextlib.contextmanager
def open_rdf(file: File, context: ReadContext) -> Iterator[TextTable | None]:
    yield make_triple_table(file.name, "triple", _parse_file(file, context), 3)


@contextlib.contextmanager
def open_rdflib_graph(graph: Any, context: ReadContext) -> Iterator[TextTable | None]:
    """Sorts the triples, as rdflib's order and blank node ids differ between processes."""
    from rdflib import BNode, Literal

    # Unlike the whole graph, one predicate's triples come in insertion order.
    triples = [x for p in set(graph.predicates()) for x in graph.triples((None, p, None))]
    triples.sort(key=lambda triple: ["" if isinstance(x, BNode) else x.n3() for x in triple])
    kept = [x for x in triples if context.options.keep_literals or not isinstance(x[2], Literal)]
    ids: dict[Any, int] = {}

    def get_label(term: Any) -> str:
        if isinstance(term, BNode):
            return f"_:{context.blank_node_scope or 'node'}-{ids.setdefault(term, len(ids))}"
        return term.n3() if isinstance(term, Literal) else str(term)

    rows = ((number, *map(get_label, triple)) for number, triple in enumerate(kept, 1))

    def read_rows() -> Iterator[tuple]:
        yield from rows  # first, so that literals do not change the numbers of blank nodes
        if not context.collects_attributes or context.options.keep_literals:
            return _report_counts(
                {"literal": len(triples) - len(kept)}, "the rdflib graph", context
            )
        for head, relation, tail in triples:
            if isinstance(tail, Literal):
                context.attributes.add_literal(
                    get_label(head), str(relation), str(tail), tail.language
                )

    yield make_triple_table("The rdflib graph", "triple", read_rows(), 3)


def _parse_file(file: File, context: ReadContext) -> Iterator[tuple]:
    rdf, extension = import_extra("pyoxigraph", "Reading RDF"), _detect_extension(file)
    syntax, is_n3 = rdf.RdfFormat.from_extension(extension), extension == "n3"
    # Only line formats name every blank node. The parser names the others at random.
    keeps_ids = extension in ("nt", "nq") and not context.blank_node_scope
    scope, ids, formulas = context.blank_node_scope or file.stem.lower(), {}, set()  # type: ignore[var-annotated]
    base = None if extension in ("nt", "nq", "jsonld") else _BASE
    counts: collections.Counter[str] = collections.Counter()

    def get_label(term: Any) -> str:
        if isinstance(term, rdf.NamedNode):
            iri = term.value
            return _restore_relative(iri) if base and iri.startswith("relative:") else iri or "<>"
        if keeps_ids or isinstance(term, rdf.Literal):
            return str(term)
        # A blank node, or a triple term, which may contain some.
        text = str(term).replace(_BASE, "")
        return _BLANK_NODE.sub(lambda x: f"_:{scope}-{ids.setdefault(x[0], len(ids))}", text)

    def add_literal(quad: Any) -> None:
        labels = get_label(quad.subject), get_label(quad.predicate)
        context.attributes.add_literal(*labels, quad.object.value, quad.object.language)

    deferred: list[Any] = []  # or literals would change the numbers of blank nodes
    with file.open() as stream:
        if stream.peek(3).startswith(codecs.BOM_UTF8):  # the parser rejects it
            stream.read(3)
        quads = enumerate(rdf.parse(stream, syntax, base_iri=base, lenient=True), 1)
        while True:
            try:
                for number, quad in quads:
                    head, relation, tail = quad.subject, get_label(quad.predicate), quad.object
                    if is_n3 and not isinstance(quad.graph_name, rdf.DefaultGraph):
                        formulas.add(quad.graph_name)
                        counts["formula"] += 1
                    elif is_n3 and (formulas & {head, tail} or "/swap/log#" in relation):
                        counts["formula"] += 1
                    elif isinstance(tail, rdf.Literal) and not context.options.keep_literals:
                        if context.collects_attributes:
                            is_blank = not keeps_ids and not isinstance(head, rdf.NamedNode)
                            (deferred.append if is_blank else add_literal)(quad)
                        else:
                            counts["literal"] += 1
                    else:
                        if relation == _ON_PROPERTY:
                            counts["restriction"] += 1
                        yield number, get_label(head), relation, get_label(tail)
                for quad in deferred:
                    add_literal(quad)
                return _report_counts(counts, file.name, context)
            except SyntaxError as error:
                if not (is_n3 and "not allowed in regular RDF" in error.msg):  # as a variable
                    raise _make_syntax_error(file, syntax.name, error.msg) from None
                counts["formula"] += 1


def _detect_extension(file: File) -> str:
    """Resolves the syntax of an .owl or .rdf file, and rejects unbounded nesting."""
    if (extension := file.suffix[1:]) not in ("jsonld", "owl", "rdf"):
        return extension
    with file.open() as stream:
        content = stream.read(-1 if extension == "jsonld" else 1 << 16)
    if extension == "jsonld":
        content = content.replace(b"\\\\", b"").replace(b'\\"', b"")
        codes = np.frombuffer(content.translate(None, bytes({*range(256)} - {*b'"[]{}'})), np.uint8)
        brackets = codes[~np.logical_xor.accumulate(codes == ord('"')) & (codes != ord('"'))]
        if np.cumsum(np.where(np.isin(brackets, [*b"[{"]), 1, -1)).max(initial=0) > MAX_JSON_DEPTH:
            raise UserError(f"{file.name} is nested over {MAX_JSON_DEPTH} levels deep. Flatten it.")
        return extension
    if not re.match(rb"(\xef\xbb\xbf)?\s*<([?!]|[\w:]+\s)", content):
        return "ttl"
    if re.search(rb"<!ENTITY[^>&]*&[^>&]*&", content):  # their expansion can be exponential
        raise _make_syntax_error(file, "RDF/XML", "An entity refers to several others")
    root = re.search(rb"<\w[^>]*", content)
    if root and re.match(rb"<(\w+:)?Ontology\s(?!.*:about)", root[0], re.DOTALL):
        raise _make_syntax_error(file, "RDF/XML", "Its root element is that of OWL/XML")
    return "rdf"


def _restore_relative(iri: str) -> str:
    match = _RELATIVE.match(iri)
    depth = match[1].count("~") if match and match[1] else _BASE_DEPTH
    return "../" * (_BASE_DEPTH - depth) + iri[match.end() if match else 0 :] or "<>"


def _make_syntax_error(file: File, syntax: str, cause: str) -> UserError:
    problem = f"is not valid {syntax}. {cause.rstrip('.')}."
    if "remote context" in cause:
        problem = "has a remote @context, which is never fetched. Paste the context into the file."
    elif file.suffix in (".owl", ".rdf"):
        problem += " Save OWL/XML, functional or Manchester syntax as Turtle (.ttl)."
    return UserError(f"{file.name} {problem}")


def _report_counts(counts: dict[str, int], name: str, context: ReadContext) -> None:
    for key in filter(counts.get, counts):
        context.notices.warn(Message(_WARNINGS[key], format_count(counts[key], "triple"), name))
