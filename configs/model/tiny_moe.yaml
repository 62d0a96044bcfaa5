# Qwen3-MoE-shaped, and small enough to train on a laptop.
name: tiny_moe
num_layers: 4
hidden_size: 128
ffn_hidden_size: 128  # of each expert
num_attention_heads: 8
num_query_groups: 4
head_dim: 16
qk_norm: true
vocab_size: 256
rope_base: 10000
norm_eps: 1.0e-6
init_std: 0.04
tie_embeddings: false
rope_scaling_factor: null
context_length: null
num_experts: 4
top_k: 2
normalize_top_k: null
shared_expert_hidden_size: 0
load_balancing_weight: 0.01
