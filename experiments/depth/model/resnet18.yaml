params:
  model: {width: 32, frozen: 4, spread: 0.1}
init: {from: 'hf://timm/resnet18.a1_in1k/model.safetensors', into: encoder}
