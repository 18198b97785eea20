_target_: src.data.blobs.Blobs
data_dir: ${paths.data_dir}
batch_size: 8
sizes: [64, 16, 16]
