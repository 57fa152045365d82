code: KP309
name: broken-graph
severity: high
cause: >
  torch.compile now cuts the code into several graphs, which write their results to memory for each other. Or it has
  reached its limit of recompilations, and runs the remaining calls eagerly.
fixes:
  - do: find the guard that differs between calls with TORCH_LOGS=recompiles, and take that value out of the function
    when: gave_up_compiling
  - do: find the breaks with TORCH_LOGS=graph_breaks, and keep them out with fullgraph=True
    when: not gave_up_compiling
example: |
  - print(hidden.shape)
    return gate * hidden
shows: "{graphs} graph{'' if graphs == 1 else 's'}{', and eager calls' if gave_up_compiling else ''}"
evidence: [gave_up_compiling]
regression:
  when: (now.gave_up_compiling and not was.gave_up_compiling) or now.graphs >= max(2 * was.graphs, was.graphs + 2)
  message: "torch.compile now {'leaves some calls to eager code' if now.gave_up_compiling else 'cuts the code into pieces'}"
