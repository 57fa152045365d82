"""A few entries of a cache are written where they lie, not to a copy of it that is then copied back.

The tracer holds every write to an argument until the end, so that a size that sends the call to the original
finds nothing changed. Such checks move ahead of the write here.
"""

from torch.fx import Node

from pytest_kernelpro.structure.aliases import is_given, is_write, is_written, orders_of_writes, owner_of, touches
from pytest_kernelpro.structure.graph import expect, has_effect, operator_of

SPARSE_WRITES = ("index_copy", "index_put", "index_add", "index_fill", "scatter", "scatter_add")


def _checks_after(node: Node) -> list[Node]:
    """With all that they need of what comes after it, in order."""
    found = [each for each in node.graph.nodes if each.target is expect and each > node]
    for each in found:
        found += [source for source in each.all_input_nodes if source >= node and source not in found]
    return sorted(found)


def write_in_place(node: Node) -> None:
    given = node.args[0]
    if node.op != "call_method" or not isinstance(given, Node) or not is_given(given) or owner_of(given) is not given:
        return
    back = next((each for each in node.users if operator_of(each) == "copy_" and each.args == (given, node)), None)
    others = [each for each in node.graph.nodes if each > node and each is not back]
    checks = _checks_after(node)
    if back is None or any(touches(each, given) for each in others) or node in checks or is_written(node):
        return
    held_back = {later for earlier, later in orders_of_writes(node.graph) if earlier > node}
    if any(has_effect(each) or is_write(each) or each in held_back for each in checks):
        return
    for check in checks:
        node.prepend(check)
    node.graph.erase_node(back)
    node.target = f"{operator_of(node)}_"
    node.meta |= {"writes": True, "effect": True}
