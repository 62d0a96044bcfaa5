# In TransformerEngine's format. Pass its path as stats.config, or to Collector.from_yaml.
qkv_and_fc2:
  enabled: True
  layers:
    layer_types: [layernorm_linear, fc2]
  transformer_engine:
    LogNvfp4TensorStats:
      enabled: True
      tensors_struct:
        - {tensor: activation, stats: [underflows%, mse], freq: 2}
        - {tensor: gradient, stats: [snr_db, clipped%], freq: 10, start_step: 100, end_step: 900}
