# The shape of Llama 3 8B.
name: dense_8b
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
num_query_groups: 8
head_dim: 128
qk_norm: false
vocab_size: 128256
rope_base: 500000
norm_eps: 1.0e-5
init_std: 0.02
num_experts: 0
top_k: 0
shared_expert_hidden_size: 0
load_balancing_weight: 0.0
