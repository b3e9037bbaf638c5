# The public surface of release 0.2.0, read from that release. Never edit it: a new release gets a new file.
python:
  partial_fc:AM: m=0.35
  partial_fc:SGD: head, lr, momentum=0.0, weight_decay=0.0
  partial_fc:SGD.catch_up: ''
  partial_fc:AdaFace: m=0.4, h=0.333, straight_through=False
  partial_fc:AdamW: head, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01
  partial_fc:Arc: m=0.5, straight_through=False
  partial_fc:Combined: m1=1.0, m2=0.2, m3=0.3
  partial_fc:Focal: gamma=2.0
  partial_fc:Hard: keep=0.9
  partial_fc:Loss: margin=None, t=1.0, scale=30.0, mining=None, t_ramp=0, fixed=False, filter=None
  partial_fc:PartialFC: num_classes, dim, loss=None, sample_rate=1.0, *, compute_dtype=None, state_dtype=None,
    workspace_mb=None, device=None, dtype=None, seed=0, group=None, kernels='auto', tile_rows=None
  partial_fc:PartialFC.loss: null
  partial_fc:PartialFC.sample_rate: null
  partial_fc:PartialFC.state_dtype: null
  partial_fc:PartialFC.sampled: null
  partial_fc:PartialFC.centers: ''
  partial_fc:PartialFC.load_centers: rows
  partial_fc:PartialFC.zero_grad: set_to_none=True
  partial_fc:PerSample: loss, cosine
  partial_fc:Sphere: m=4, lambda_start=1000.0, lambda_min=5.0, decay=0.0001
  partial_fc:check_kernels: device, compute_dtype=..., kernels='auto', state_dtype=...
  svface:DetectorChoice: detector='default', landmark_cnn=None, side=640, min_score=0.5, precision='float32'
  svface:DetectorChoice.name: null
  svface:Event: kind, step, metrics=..., checkpoint=None
  svface:Face: box, landmarks, score, crop, embedding, quality, poor
  svface:FaceConfig: null
  svface:Gallery: folder, recognizer
  svface:Gallery.people: null
  svface:Gallery.faces: ''
  svface:Gallery.embeddings: ''
  svface:Gallery.enroll: person, photos, *, replace=False
  svface:Gallery.remove: people
  svface:Gallery.drop: faces
  svface:Gallery.threshold: far=None
  svface:Gallery.identify: photo, *, far=None, threshold=None
  svface:Gallery.identify_each: photos, *, far=None, threshold=None
  svface:Gallery.nearest: photo, k=5
  svface:Gallery.search: embeddings, k=5
  svface:InputError: null
  svface:Match: face, person, score, nearest
  svface:NoFace: null
  svface:NoThreshold: null
  svface:Outage: null
  svface:PoorFace: null
  svface:Recognizer: model, *, aligned=False, flip=True, detector=None, device=None, mean=None, std=None,
    bgr=None, precision='float32'
  svface:Recognizer.preprocessing: null
  svface:Recognizer.faces: photo
  svface:Recognizer.faces_in_each: photos
  svface:Recognizer.embed: photos, *, missing='raise'
  svface:Recognizer.embed_with_faces: photos
  svface:Recognizer.compare: first, second
  svface:Recognizer.same_person: first, second, far=None
  svface:Recognizer.threshold: far=None
  svface:Stopped: null
  svface:SvfaceError: null
  svface:export: model, out, *, precision='float32', calibrate=None, val=None, mean=None, std=None, bgr=None,
    overwrite=False
  svface:load_config: schema, source, overrides=()
  svface:open_detector: choice=None, device=None, *, landmarks=False
  svface:open_embedder: model, device=None, *, mean=None, std=None, bgr=None, precision='float32'
  svface:register_backbone: name, factory
  svface:train: config, overrides=None, *, nproc=1, callback=None
commands:
  demo: --out --photos overrides --json
  train: config overrides --nproc --json
  submit: words --nodes --gpus-per-node --ranks-per-node --cpus-per-rank --partition --account --time
    --signal-seconds --name --logs --sbatch --setup --sweep --check-data --no-check-data --dry-run --json
  report: runs --out --overwrite --json
  align: photos out --images --landmarks --side --min-face --detector --landmark-cnn --detect-side --min-score
    --nproc --json --precision --person-depth --outage-seconds --skip-missing --update --allow-drop
  inspect: data --images --json --person-depth --same-names --nproc
  clean: model data out --add --update --against --outlier-threshold --relabel-threshold --merge-threshold
    --duplicate-threshold --overlap-threshold --images --person-depth --mean --std --bgr --rgb --no-flip
    --precision --nproc --json
  pack: folder out --images --json --person-depth --same-names --folders --nproc
  forget: name places --yes --face --model --threshold --show --also --image --mean --std --bgr --rgb
    --no-flip --precision --detector --landmark-cnn --detect-side --min-score --aligned --json
  detect: images --draw --images --detector --landmark-cnn --detect-side --min-score --nproc --json --precision
  compare: model first second --far --mean --std --bgr --rgb --no-flip --precision --detector --landmark-cnn
    --detect-side --min-score --aligned --json
  embed: model images out --images --mean --std --bgr --rgb --no-flip --precision --detector --landmark-cnn
    --detect-side --min-score --aligned --nproc --overwrite --json
  enroll: model people gallery --replace --remove --drop --list --rebuild --allow-drop --images --person-depth
    --mean --std --bgr --rgb --no-flip --precision --detector --landmark-cnn --detect-side --min-score
    --aligned --nproc --json
  identify: model gallery photos --far --threshold --draw --images --mean --std --bgr --rgb --no-flip
    --precision --detector --landmark-cnn --detect-side --min-score --aligned --nproc --json
  export: model out --precision --calibrate --val --mean --std --bgr --rgb --overwrite --json
  plan: config --gpus overrides --gpu-memory --identities --samples --speed --cpu --json
  doctor: --nproc --json
  tune: config overrides --nproc --minutes --json
  detector train: config overrides --nproc --json
  detector eval: detector labels --images --curves --landmark-cnn --detect-side --min-score --overwrite
    --json
  detector export: detector out --half --overwrite --json
  eval verify: model people --far --groups --store-thresholds --gallery-model --images --person-depth
    --mean --std --bgr --rgb --no-flip --precision --detector --landmark-cnn --detect-side --min-score
    --aligned --save --overwrite --nproc --json --baseline --fail-if --baseline-mean --baseline-std --baseline-bgr
    --baseline-rgb --pictures
  eval pairs: model file --images --far --groups --gallery-model --mean --std --bgr --rgb --no-flip --precision
    --save --overwrite --nproc --json --cache --no-cache --baseline --fail-if --baseline-mean --baseline-std
    --baseline-bgr --baseline-rgb --pictures
  eval blufr: model file --images --mean --std --bgr --rgb --no-flip --precision --save --overwrite --nproc
    --json --cache --no-cache
  eval megaface: model probes distractors --images --distractor-images --probe-noise --distractor-noise
    --mean --std --bgr --rgb --no-flip --precision --save --overwrite --nproc --json --cache --no-cache
  eval trillion: model labelled distractors --images --distractor-images --mean --std --bgr --rgb --no-flip
    --precision --save --overwrite --nproc --json --cache --no-cache
  eval ijb: model folder --images --lengths --no-lengths --detector-score --no-detector-score --rule --mean
    --std --bgr --rgb --no-flip --precision --save --overwrite --nproc --json --cache --no-cache
  bench head: --classes --sample-rate --batch --dim --t --workspace-mb --state-dtype --nproc --threads
    --steps --baseline --no-baseline --bfloat16 --no-bfloat16 --peer --json
  bench loader: config overrides --images --json
  bench train: config overrides --nproc --steps --classes --peer --baseline --json
  bench detect: images --yunet --photos --detector --landmark-cnn --detect-side --json
face_keys: out seed train.precision train.reduce_dtype train.zero train.channels_last train.compile train.cuda_graphs
  train.recompute train.batch train.accumulate train.epochs train.steps train.patience train.optimizer
  train.lr train.momentum train.weight_decay train.warmup train.schedule train.power train.milestones
  train.gamma train.clip train.max_skipped train.max_collapsed train.freeze_batch_norm checkpoint.every
  checkpoint.minutes checkpoint.keep checkpoint.allow log.every log.validate_every log.to log.project
  data.train data.shares data.images data.person_depth data.same_names data.val data.exclude data.loader
  data.threads data.stage data.max_broken data.outage_seconds data.augment.flip data.augment.crop data.augment.blackout
  data.augment.low_resolution data.augment.blur data.augment.jitter data.augment.brightness data.augment.contrast
  data.augment.saturation data.augment.erase model.name model.dim model.dropout model.side model.mean
  model.std model.bgr model.options loss.margin loss.options loss.m loss.h loss.straight_through loss.m1
  loss.m2 loss.m3 loss.anneal loss.scale loss.t loss.t_ramp loss.fixed loss.filter loss.mining loss.gamma
  loss.keep head.sample_rate head.state_dtype head.workspace_mb head.kernels resize.sides resize.until
  init.model init.keep_centers init.freeze init.centers init.checkpoints distill.teacher distill.weight
  distill.alone distill.cache distill.mean distill.std distill.bgr
detector_keys: out seed train.precision train.reduce_dtype train.zero train.channels_last train.compile
  train.cuda_graphs train.recompute train.batch train.accumulate train.epochs train.steps train.patience
  train.optimizer train.lr train.momentum train.weight_decay train.warmup train.schedule train.power train.milestones
  train.gamma train.clip train.max_skipped train.max_collapsed train.freeze_batch_norm checkpoint.every
  checkpoint.minutes checkpoint.keep checkpoint.allow log.every log.validate_every log.to log.project
  data.train data.images data.shares data.holdout data.crop data.least_face data.occluded data.tight data.rotated
  data.cache_mb data.threads data.max_broken data.outage_seconds model.name model.init loss.box loss.box_weight
  loss.landmark_weight loss.fallback
presets: demo glint360k-r100 glint360k-r100-fast lfw-cpu lfw-fiw-cpu ms1mv2-adaface ms1mv3-r50 ms1mv3-r50-fast
  noisy-r50 paper paper-irse smoke webface42m-r100 webface42m-r100-fast webface42m-vit-b webface42m-vit-b-fast
detector_presets: compact faceboxes landmarks
networks: r18 r34 r50 r100 r200 ir18 ir50 ir101 mbf mbf_large vit_t vit_t_dp005_mask0 vit_s vit_s_dp005_mask_0
  vit_b vit_b_dp005_mask_005 vit_l_dp005_mask_005 vit_h attention56 attention_irse medium small tiny
