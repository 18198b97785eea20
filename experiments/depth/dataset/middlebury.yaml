params:
  datamodule:
    _target_: middlebury.Middlebury
    root: ${params.data}
    loaders: ${params.loaders}
    size: [160, 224]
    # Every fourth of the 2014 scenes in alphabetical order, from the second and from the fourth.
    val: [Art, Pipes, Shelves]
    test: [Motorcycle, Playtable, Vintage]
