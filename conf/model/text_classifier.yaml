_target_: ddpx.recipes.text_classify.text_classifier
name: distilbert/distilbert-base-uncased
