seed: 0
epochs: 4
global_batch_size: 48
loader_workers: 1
streaming: true
chunk: 24  # characters in one forward call, when streaming
compile_backend: eager  # inductor pays for itself on a GPU, and takes minutes to start on a CPU
optimizer: adam  # or sgd
learning_rate: 0.01
decay: 0.7
