name: huggingface
