name: language_model
