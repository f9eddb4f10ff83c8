name: huggingface
# A model's name on the hub, or a folder that save_pretrained wrote.
pretrained: null
revision: null
dropout: true
