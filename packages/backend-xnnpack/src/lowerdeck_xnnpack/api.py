"""What a plugin needs to lower an operator for `xnnpack`. Nothing else in this package is public.

Such a lowering is given a `GraphEmitter`. The table `NODES` in this package's schema.py lists each
kind of node that it can append, with the fields.
"""

from lowerdeck_xnnpack.emitter import GraphEmitter

__all__ = ["GraphEmitter"]
