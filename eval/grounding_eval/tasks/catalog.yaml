# The built-in tasks. `reader` is a function of this package; it gets the `files` (pinned in files.tsv) and `options`.
# The prompts are fixed: changing one changes every score, and `compare` will refuse to mix old scores with new.

shared:
  comparison_prompts: &comparison_prompts
    - "Compared with the {b}, the {a} is"
    - "Q: Is the {a} {more} or {less} than the {b}? A: It is"
    - "Think of the {a} and the {b}. Of the two, the {a} is"
  size_words: &size_words [larger, smaller, bigger]
  vec: &vec
    groups: [physical, vec]
    reader: probes.labeled_pairs
    source: github.com/TobiasLee/VEC
    license: see the source
    citation: Li et al. 2023
  spatial: &spatial
    groups: [physical, spatial_commonsense]
    reader: probes.labeled_pairs
    source: github.com/xxxiaol/spatial-commonsense
    license: see the source
    citation: Liu et al. 2022
  vicomte: &vicomte
    groups: [visual, vicomte]
    reader: probes.vicomte
    source: github.com/ChenyuHeidiZhang/VL-commonsense
    license: MIT
    citation: Zhang et al. 2022

tasks:
  piqa:
    groups: [physical]
    items: 1838
    reader: standard.piqa
    files: [piqa/valid.jsonl, piqa/valid-labels.lst]
    train: [piqa/train-first25pc.jsonl, piqa/train-first25pc-labels.lst]
    source: github.com/ybisk/ybisk.github.io
    license: AFL-3.0
    citation: Bisk et al. 2020
  prost:
    groups: [physical]
    items: 18736
    reader: standard.prost
    files: [prost/default.jsonl.gz]
    source: huggingface.co/datasets/corypaik/prost
    license: Apache-2.0
    citation: Aroca-Ouellette et al. 2021
  vec_mass:
    <<: *vec
    items: 654
    files: [vec/mass.json]
    options: {keys: [obj1, obj2], prompts: *comparison_prompts, words: [heavier, lighter]}
  vec_temperature:
    <<: *vec
    items: 422
    files: [vec/temperature.json]
    options: {keys: [obj1, obj2], prompts: *comparison_prompts, words: [hotter, colder, warmer, cooler]}
  vec_hardness:
    <<: *vec
    items: 1016
    files: [vec/hardness.json]
    options: {keys: [obj1, obj2], prompts: *comparison_prompts, words: [harder, softer]}
  spatial_size:
    <<: *spatial
    items: 500
    files: [spatial_commonsense/size/data.json]
    options: {keys: [obj_a, obj_b], prompts: *comparison_prompts, words: *size_words}
  spatial_height:
    <<: *spatial
    items: 500
    files: [spatial_commonsense/height/data.json]
    options: {keys: [obj_a, obj_b], prompts: *comparison_prompts, words: [taller, shorter]}
  spatial_position:
    <<: *spatial
    items: 224
    reader: probes.position
    files: [spatial_commonsense/posrel/data.json]
    options:
      prompts:
        - "{scene} The {a} is"
        - "{scene} Q: Where is the {a}? A: The {a} is"
        - "{scene} In this scene, the {a} is located"
  relative_size:
    groups: [physical]
    items: 486
    reader: probes.relative_size
    files: [relative_size/sizePairsFull.txt]
    options: {prompts: *comparison_prompts, words: *size_words}
    source: a copy at github.com/Victorwz/VaLM
    license: see the source
    citation: Bagherinezhad et al. 2016

  # The readers of `ratings` give scales, from which pairs are drawn. A scale's words are its two comparatives, then
  # others that state the answer. A scale without any is asked by its name.
  things_size:
    groups: [ratings]
    ratings: true
    items: 7091
    reader: ratings.things
    files: [thingsplus/size_fixed.csv]
    options: {words: *size_words}
    source: github.com/ViCCo-Group/THINGS-data
    license: CC0
    citation: Stoinski et al. 2023
  forbes:
    groups: [ratings]
    ratings: true
    items: 7296
    reader: ratings.forbes
    files: [forbes2019/abstract.csv]
    options:
      scales:
        cold: [colder, warmer]
        fast: [faster, slower]
        fragile: [weaker, stronger, fragile]
        hand_held: [handier, bulkier]
        hard: [harder, softer]
        heavy: [heavier, lighter]
        hot: [hotter, cooler]
        large: *size_words
        light_weight: [lighter, heavier]
        sharp: [sharper, blunter]
        shiny: [shinier, duller]
        slimy: [slimier, drier]
        smooth: [smoother, rougher]
        squishy: [squishier, firmer]
        tall: [taller, shorter]
        wet: [wetter, drier]
    source: github.com/mbforbes/physical-commonsense
    license: MIT
    citation: Forbes et al. 2019
  newton:
    groups: [ratings]
    ratings: true
    items: 2839
    reader: ratings.newton
    files: [newton/confident_questions.csv]
    options:
      scales:
        brittleness: []
        elasticity: []
        hardness: [harder, softer]
        malleability: []
        sharpness: [sharper, blunter]
        smoothness: [smoother, rougher]
        softness: [softer, harder]
        stiffness: [stiffer, flimsier]
    source: github.com/NewtonReasoning/Newton
    license: none stated
    citation: Wang et al. 2023

  memory_colors:
    groups: [visual]
    items: 109
    reader: probes.memory_colors
    files: [memory_colors/memory_colors.jsonl]
    options:
      prompts:
        - "The color of {described} is"
        - "The usual color of {described} is"
        - "Q: What is the color of {described}? A: It is"
    source: github.com/lovhag/measure-visual-commonsense-knowledge
    license: see the source
    citation: Norlund et al. 2021
  memory_colors_cloze:  # the 13 published templates, for masked models
    groups: []
    items: 109
    reader: probes.memory_colors
    files: [memory_colors/memory_colors.jsonl]
    options:
      prompts:
        - "Q: What is the color of {described}? A: It is [MASK]."
        - "Q: What is the color of {described}? [SEP] A: It is [MASK]."
        - "Q: What is the colour of {described}? A: It is [MASK]."
        - "What is the color of {described}? [MASK]."
        - "What is the color of {described}? [SEP] [MASK]."
        - "What is the colour of {described}? [MASK]."
        - "The color of {described} is [MASK]."
        - "The usual color of {described} is [MASK]."
        - "{described} usually has the color of [MASK]."
        - "What is the usual color of {described}? [MASK]."
        - "What is the usual color of {described}? [SEP] [MASK]."
        - "What is the typical color of {described}? [MASK]."
        - "What is the typical color of {described}? [SEP] [MASK]."
    source: github.com/lovhag/measure-visual-commonsense-knowledge
    license: see the source
    citation: Norlund et al. 2021
  coda:
    groups: [visual]
    items: 521
    reader: probes.coda
    files: [coda/objects.jsonl, coda/annotations.jsonl]
    options:
      prompts:
        - "Most {plural} {are}"
        - "Everyone knows that {plural} {are}"
        - "{this_is}"  # "This apple is", "These headphones are"
    source: github.com/nala-cub/coda
    license: Apache-2.0
    citation: Paik et al. 2021
  vicomte_color:
    <<: *vicomte
    items: 574
    files: [vicomte/db/color/test.jsonl, vicomte/words/color-words.txt]
    options:
      prompts: ["The color of the {object} is", "The {object} has color", "The {object} can be of color"]
  vicomte_shape:
    <<: *vicomte
    items: 140
    files: [vicomte/db/shape/test.jsonl, vicomte/words/shape-words.txt]
    options:
      prompts: ["The shape of the {object} is", "The {object} has shape", "The {object} can be of shape"]
  vicomte_material:
    <<: *vicomte
    items: 284
    files: [vicomte/db/material/test.jsonl, vicomte/words/material-words.txt]
    options:
      prompts: ["The material of the {object} is", "The {object} is made of", "The {object} can be made of"]
  vicomte_size:
    <<: *vicomte
    items: 400
    reader: probes.vicomte_size
    files: [vicomte/db/size_larger/test.jsonl, vicomte/db/size_smaller/test.jsonl]
    options: {prompts: *comparison_prompts, words: *size_words}

  arc_easy:
    groups: [general]
    items: 2376
    reader: standard.arc
    files: [arc_easy/test.jsonl]
    source: huggingface.co/datasets/allenai/ai2_arc
    license: CC BY-SA 4.0
    citation: Clark et al. 2018
  winogrande:
    groups: [general]
    items: 1267
    reader: standard.winogrande
    files: [winogrande/dev.jsonl, winogrande/dev-labels.lst]
    source: a copy at github.com/zhang-edward/WinoGrande
    license: CC BY
    citation: Sakaguchi et al. 2020
  lambada:
    groups: [general]
    kind: greedy
    items: 5153
    reader: standard.lambada
    files: [lambada/lambada_test.jsonl]
    source: OpenAI's version, a copy at github.com/cybertronai/bflm
    license: see the source
    citation: Paperno et al. 2016
  blimp:
    groups: [general]
    items: 8000
    reader: standard.blimp
    files:
      - blimp/anaphor_gender_agreement.jsonl
      - blimp/animate_subject_trans.jsonl
      - blimp/causative.jsonl
      - blimp/determiner_noun_agreement_1.jsonl
      - blimp/irregular_past_participle_verbs.jsonl
      - blimp/npi_present_1.jsonl
      - blimp/regular_plural_subject_verb_agreement_1.jsonl
      - blimp/wh_questions_object_gap.jsonl
    source: 8 paradigms of github.com/alexwarstadt/blimp
    license: CC BY 4.0
    citation: Warstadt et al. 2020
  wikitext2:
    groups: [general]
    kind: perplexity
    items: 62
    reader: standard.wikitext
    files: [wikitext2/wiki.test.raw]
    source: a copy without blank lines at github.com/Tylogi/TyloQuant
    license: CC BY-SA 3.0
    citation: Merity et al. 2016
  simlex999:
    groups: [general]
    kind: similarity
    items: 999
    reader: standard.simlex
    files: [simlex999/SimLex-999.txt]
    source: a copy at github.com/mrmechko/simcross
    license: see the source
    citation: Hill et al. 2015

  copa:
    groups: [cues]
    kind: pairs
    items: 1000
    reader: cues.balanced_copa
    files: [copa/balanced-copa-dev-all.xml]
    source: the balanced set, github.com/Balanced-COPA/Balanced-COPA
    license: see the source
    citation: Roemmele et al. 2011; Kavumba et al. 2019
  arct:
    groups: [cues]
    kind: pairs
    items: 888
    reader: cues.negated_arct
    files: [arct/test-adv-negated.csv]
    source: the negated set, github.com/IKMLab/arct2
    license: see the source
    citation: Habernal et al. 2018; Niven and Kao 2019
  hans_like:
    groups: [cues]
    items: 3008
    reader: cues.hans_like
    files: [hans_like/dev_32.csv]
    source: github.com/ChicagoHAI/hans-explanations; not comparable with HANS
    license: see the source
    citation: ChicagoHAI, after McCoy et al. 2019
