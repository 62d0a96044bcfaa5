# DeepSeek-V3-shaped, and small enough to train on a laptop.
name: tiny_deepseek
num_layers: 4
hidden_size: 128
vocab_size: 256
norm_eps: 1.0e-6
init_std: 0.04
tie_embeddings: false
context_length: null

# Latent attention
num_attention_heads: 8
num_query_groups: 8
kv_lora_rank: 32
q_lora_rank: 64
head_dim: 16  # of a query or key, without its rotary part
rope_head_dim: 16
value_head_dim: 16
qk_norm: false
rope_base: 10000
rope_scaling_factor: null  # YaRN

# The first layers are dense, and the rest have experts
dense_layers: 1
dense_ffn_hidden_size: 256
ffn_hidden_size: 64  # of each expert
shared_expert_hidden_size: 64
num_experts: 8
top_k: 2
expert_groups: 2
top_groups: 1
normalize_top_k: null
router: sigmoid
router_scale: 2.5
router_bias_rate: 0.001
load_balancing_weight: 0.0001
