_target_: ddpx.recipes.pretrained.image_classifier
pretrained: timm/resnet18.a1_in1k
