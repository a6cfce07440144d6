"""The usual names of columns. They match in any letter case, with or without punctuation and a final `id`."""

import re
from collections.abc import Sequence


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ACTORS = _words("user customer visitor member account buyer reviewer author session basket order playlist")
_THINGS = _words(
    "item product sku asin movie film book isbn track song artist album video article paper page post "
    "business venue store merchant listing game app ad offer event restaurant tag category content"
)

# Names for the two ends of an edge, from the surest to the least sure.
ENDS = [
    (
        _words("src source from sourcenode srcnode fromnode startnode"),
        _words("dst dest destination target tgt trg to targetnode dstnode tonode endnode"),
    ),
    (_words("origin"), _words("dest destination")),
    (_words("start"), _words("end")),
    (_words("head"), _words("tail")),
    (_words("subject"), _words("object")),
    (_words("parent"), _words("child")),
    (_words("sender"), _words("receiver recipient")),
    (_words("follower"), _words("followee followed")),
    (_words("citing"), _words("cited")),
    (_ACTORS, _THINGS),
    (_words("user"), _words("friend")),
]
WEIGHTS = [_words("weight weights edgeweight"), _words("rating count cnt strength frequency freq score value w")]
TIMES = [
    _words("time timestamp ts datetime eventtime eventts eventtimestamp unixtime unixts epoch createdat"),
    _words("date eventdate day dt ds"),
]
SRC_TYPES = [_words("srctype sourcetype fromtype")]
DST_TYPES = [_words("dsttype desttype destinationtype targettype totype")]
NODES = [_words("node id vertex"), _words("name")]
NODE_NAMES = [_words("name"), _words("title"), _words("displayname")]
NODE_TYPES = [_words("type nodetype"), _words("kind")]
LABELS = [_words("label labels"), _words("class category group target")]
WALKS = [_words("walk walks")]
# Beside `user`, these name another user.
_PEOPLE = r"friend|follow|contact|connect|neighbo|trust|refer|other|target|dst|dest|to$|person|.*(er|or|ee|ent|ant)$"

_ANY_USUAL = frozenset().union(*(side for pair in ENDS for side in pair), *WEIGHTS, *TIMES, *NODES, *NODE_TYPES) - {"w"}


def stem(name: str) -> str:
    """`User_ID`, `userId` and RecBole's `user_id:token` give `user`."""
    letters = re.sub(r":(token|float)$|[\W_]", "", name.casefold())
    return letters.removesuffix("id") or letters


def any_of(names: Sequence[str], usual: list[frozenset[str]]) -> bool:
    return any(stem(name) in stems for name in names for stems in usual)


def numbered_pair(names: Sequence[str]) -> tuple[int, int] | None:
    """The positions of the first two names like `node_1` and `node_2`, or `gene_a` and `gene_b`."""
    lowered = [name.casefold() for name in names]
    for position, name in enumerate(lowered):
        for first, second in (("1", "2"), ("_a", "_b")):
            partner = name.removesuffix(first) + second
            if re.fullmatch(rf"\D{{2,}}{first}", name) and partner in lowered:
                return position, lowered.index(partner)
    return None


def has_ends(names: Sequence[str]) -> bool:
    """Whether these are the usual names of both ends of an edge."""
    stems = {stem(name) for name in names}
    return any(stems & sources and stems & destinations for sources, destinations in ENDS)


def is_column_like(name: str) -> bool:
    """Whether a value reads more like the name of a column than like an id."""
    return stem(name) in _ANY_USUAL or bool(re.search(r"(?i:[_ .](id|name|key|code))$|[a-z]I[dD]$", name))


def names_a_node(name: str) -> bool:
    return is_column_like(name) or stem(name) in _ACTORS | _THINGS


def are_different_kinds(source: str, destination: str) -> bool:
    """Whether two columns name different kinds of thing, which are likely to be numbered apart."""
    shorter, longer = stems = sorted((stem(source), stem(destination)), key=len)
    if set(stems) <= _ACTORS | _THINGS:
        return shorter != longer
    unknown = [one for one in stems if one not in _ACTORS and not re.match(_PEOPLE, one)]
    # `item` and `related_item` are of one kind.
    return shorter not in longer and bool(_THINGS.intersection(stems) or (_ACTORS.intersection(stems) and unknown))
