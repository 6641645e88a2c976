"""The back end of torch.compile. docs/guide/torch_compile.md is the manual.

`backend` receives each ATen graph on its way to Inductor. `fusion` offers the planner each matmul with its `prologue`
and `epilogue`, and `rewrite` puts one call of `operator` in the place of the `region` that it takes. When that call
first meets a set of shapes, `translation` makes a fusemm graph of it, and with the option `pack`, `weights` packs.
"""
