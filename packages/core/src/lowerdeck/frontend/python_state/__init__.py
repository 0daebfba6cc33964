"""Compiles the state that a model keeps in Python attributes, which one export would freeze.

A model may assign `self.hidden = h`, count its calls, or fill a cache that starts as None. Its
Python objects then pass through a few configurations, called *phases*, and each phase traces to a
different graph.

1. `model_copy` copies the model, so that tracing never changes the user's objects.
2. `trace_call` exports one call of the copy, with a `snapshot` of its objects before and after.
3. `find_phases` repeats that until calls lead only to phases that it has already seen.
4. `merge_phases` joins the imported graphs into one, which keeps the phase number as state.
"""
