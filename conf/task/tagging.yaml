name: tagging
