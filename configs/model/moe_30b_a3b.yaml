# The shape of Qwen3-30B-A3B.
name: moe_30b_a3b
num_layers: 48
hidden_size: 2048
ffn_hidden_size: 768  # of each expert
num_attention_heads: 32
num_query_groups: 4
head_dim: 128
qk_norm: true
vocab_size: 151936
rope_base: 1000000
norm_eps: 1.0e-6
init_std: 0.02
tie_embeddings: false
rope_scaling_factor: null
context_length: null
num_experts: 128
top_k: 8
normalize_top_k: null
shared_expert_hidden_size: 0
load_balancing_weight: 0.001
