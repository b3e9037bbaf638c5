# The public surface of release 0.1.0, read from that release. Never edit it: a new release gets a new file.
python:
  partial_fc:PartialFC: num_classes, dim, loss=None, sample_rate=1.0, *, compute_dtype=None, workspace_mb=None,
    device=None, dtype=None, seed=0, group=None, kernels='auto', tile_rows=None
  partial_fc:PartialFC.sample_rate: null
  partial_fc:PartialFC.sampled: null
  partial_fc:PartialFC.centers: ''
  partial_fc:PartialFC.load_centers: rows
  partial_fc:PartialFC.zero_grad: set_to_none=True
  partial_fc:PartialFC.forward: embeddings, labels
  partial_fc:PartialFC.get_extra_state: ''
  partial_fc:PartialFC.set_extra_state: state
  partial_fc:PartialFC.extra_repr: ''
  partial_fc:PartialFC.set_deepspeed_parallelism: _
  partial_fc:Loss: margin=None, t=1.0, scale=30.0, mining=None, t_ramp=0, fixed=False
  partial_fc:Loss.t_after: steps
  partial_fc:AM: m=0.35
  partial_fc:Arc: m=0.5
  partial_fc:Sphere: m=4, lambda_start=1000.0, lambda_min=5.0, decay=0.0001
  partial_fc:Combined: m1=1.0, m2=0.2, m3=0.3
  partial_fc:Focal: gamma=2.0
  partial_fc:Hard: keep=0.9
  partial_fc:SGD: head, lr, momentum=0.0, weight_decay=0.0
  partial_fc:SGD.catch_up: ''
  partial_fc:AdamW: head, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01
  partial_fc.reference:loss: embeddings, centers, labels, spec, *, sampled=None, steps=0
  partial_fc.check:check_kernels: device, compute_dtype=..., kernels='auto'
  svface.pipelines.recognize.recognizer:Recognizer: model, *, aligned=False, flip=True, detector=None,
    device=None
  svface.pipelines.recognize.recognizer:Recognizer.embed: photos
  svface.pipelines.recognize.recognizer:Recognizer.compare: first, second
  svface.pipelines.recognize.recognizer:NoFace: null
  svface.pipelines.recognize.embed:open_embedder: model, device=None
  svface.pipelines.recognize.run:train_faces: config, job=None
  svface.pipelines.recognize.config:FaceConfig: null
  svface.pipelines.detect.opening:open_detector: choice=None, device=None, *, landmarks=False
  svface.pipelines.detect.choice:DetectorChoice: detector='default', landmark_cnn=None, side=640, min_score=0.5
  svface.pipelines.runtime.config:load_config: schema, source, overrides=()
  svface.pipelines.runtime.job:Job: rank=0, world_size=1, device=..., should_stop=..., pulse=...
  svface.pipelines.runtime.job:Job.should_stop: ''
  svface.pipelines.runtime.job:Job.is_main: null
  svface.pipelines.runtime.job:Job.sum: values
  svface.pipelines.runtime.job:Job.gather: value
  svface.pipelines.runtime.job:Job.on_all: work
  svface.pipelines.runtime.job:Job.on_main: work
  svface.pipelines.runtime.errors:SvfaceError: null
  svface.pipelines.runtime.errors:InputError: null
  svface.pipelines.runtime.errors:Stopped: null
commands:
  demo: --out --photos overrides --json
  train: config overrides --nproc --json
  submit: words --nodes --gpus-per-node --ranks-per-node --cpus-per-rank --partition --account --time
    --signal-seconds --name --logs --sbatch --setup --check-data --no-check-data --dry-run --json
  report: runs --out --json
  align: photos out --images --landmarks --side --min-face --detector --landmark-cnn --detect-side --min-score
    --nproc --json
  inspect: data --json
  pack: folder out --images --json
  detect: images --draw --detector --landmark-cnn --detect-side --min-score --json
  compare: model first second --aligned --no-flip --detector --landmark-cnn --detect-side --min-score
    --json
  embed: model images out --aligned --no-flip --detector --landmark-cnn --detect-side --min-score --overwrite
    --json
  export: model out --overwrite --json
  plan: config --gpus overrides --gpu-memory --identities --cpu --json
  doctor: --nproc --json
  detector train: config overrides --nproc --json
  detector eval: detector labels --images --curves --landmark-cnn --detect-side --min-score --overwrite
    --json
  detector export: detector out --half --overwrite --json
  eval pairs: model file --images --no-flip --cache --no-cache --save --nproc --json
  eval blufr: model file --images --no-flip --cache --no-cache --save --nproc --json
  eval megaface: model probes distractors --images --distractor-images --probe-noise --distractor-noise
    --no-flip --cache --no-cache --save --nproc --json
  eval trillion: model labelled distractors --images --distractor-images --no-flip --cache --no-cache
    --save --nproc --json
  eval ijb: model folder --images --lengths --no-lengths --detector-score --no-detector-score --rule --no-flip
    --cache --no-cache --save --nproc --json
  bench head: --classes --sample-rate --batch --dim --t --workspace-mb --nproc --threads --steps --baseline
    --no-baseline --bfloat16 --no-bfloat16 --peer --json
  bench loader: config overrides --images --json
  bench train: config overrides --nproc --steps --json
  bench detect: images --yunet --photos --detector --landmark-cnn --detect-side --json
face_keys: out seed train.batch train.accumulate train.epochs train.steps train.optimizer train.lr train.momentum
  train.weight_decay train.warmup train.schedule train.power train.milestones train.gamma train.clip train.precision
  train.zero train.compile train.recompute train.max_skipped checkpoint.every checkpoint.minutes checkpoint.keep
  checkpoint.allow log.every log.validate_every data.train data.val data.exclude data.loader data.threads
  data.stage data.max_broken data.augment.flip data.augment.crop data.augment.brightness data.augment.contrast
  data.augment.saturation data.augment.erase model.name model.dim model.dropout model.side model.mean
  model.std loss.margin loss.m loss.m1 loss.m2 loss.m3 loss.anneal loss.scale loss.t loss.t_ramp loss.fixed
  loss.mining loss.gamma loss.keep head.sample_rate head.workspace_mb head.kernels init.model init.freeze
  init.centers init.checkpoints
detector_keys: out seed train.batch train.accumulate train.epochs train.steps train.optimizer train.lr
  train.momentum train.weight_decay train.warmup train.schedule train.power train.milestones train.gamma
  train.clip train.precision train.zero train.compile train.recompute train.max_skipped checkpoint.every
  checkpoint.minutes checkpoint.keep checkpoint.allow log.every log.validate_every data.train data.images
  data.shares data.holdout data.crop data.least_face data.cache_mb data.threads data.max_broken model.name
  model.init loss.box loss.box_weight loss.landmark_weight loss.fallback
presets: demo glint360k-r100 lfw-cpu ms1mv3-r50 paper-irse paper smoke webface42m-r100 webface42m-vit-b
detector_presets: compact faceboxes landmarks
networks: r18 r34 r50 r100 r200 mbf mbf_large vit_t vit_t_dp005_mask0 vit_s vit_s_dp005_mask_0 vit_b vit_b_dp005_mask_005
  vit_l_dp005_mask_005 vit_h attention56 attention_irse small tiny
