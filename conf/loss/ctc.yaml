_target_: recipe.heads.CTCHead
