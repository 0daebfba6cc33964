"""What a plugin needs to lower an operator for `xnnpack`. Nothing else in this package is public.

Such a lowering is given a `GraphEmitter`. `schema.NODES` has each kind of node and its fields.
"""

from lowerdeck_xnnpack.emitter import GraphEmitter

__all__ = ["GraphEmitter"]
