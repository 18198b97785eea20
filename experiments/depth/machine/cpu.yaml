params: {data: data/middlebury, loaders: 0}
per_machine: [params.data, params.loaders, params.datamodule.root, params.datamodule.loaders]
