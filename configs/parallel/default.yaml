tp: 1
pp: 1
ep: 1
cp: 1                    # context parallelism is not supported yet
dp: null                 # null: the ranks that tp and pp leave
expert_tp: null          # null: tp
sequence_parallel: null  # null: on where tp > 1
timeout_seconds: 600     # a collective that waits longer ends the job
