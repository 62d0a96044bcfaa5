# Llama-shaped, and small enough to train on a laptop.
name: tiny_dense
num_layers: 4
hidden_size: 128
ffn_hidden_size: 384
num_attention_heads: 8
num_query_groups: 4
head_dim: 16
qk_norm: false
vocab_size: 256
rope_base: 10000
norm_eps: 1.0e-6
init_std: 0.04
num_experts: 0
top_k: 0
shared_expert_hidden_size: 0
load_balancing_weight: 0.0
