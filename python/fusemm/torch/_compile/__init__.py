"""The back end of torch.compile. docs/guide/torch_compile.md is the manual.

`backend` receives each ATen graph on its way to Inductor. `rewrite` puts one call of `operator` in the place of each
`region`: a matmul with its `prologue` and `epilogue`. When that call first meets a set of shapes, `translation` turns
the region into a fusemm graph, and with the option `pack`, `weights` packs its parameters.
"""
