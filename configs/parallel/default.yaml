tp: 1
pp: 1
ep: 1
cp: 1
dp: null                     # null: the ranks that tp, cp and pp leave
virtual_stages: 1            # the chunks of layers on each pipeline rank
last_stage_layers: null      # for layers that pp does not divide; null: as many as on the other stages
expert_tp: null              # null: tp
sequence_parallel: null      # null: on where tp > 1
overlap_grad_reduce: false   # sum the gradients over data-parallel ranks during the backward pass
overlap_param_gather: false  # with that and optimizer.distributed: gather the new weights during the forward pass
bucket_size: null            # the parameters in one overlapped message; null: Megatron's choice
timeout_seconds: 600         # a collective that waits longer ends the job
