# Is a point above or below the sine curve? Run make_points.py first.
settings:
  width: 32
  depth: 2

model:
  - input: point
  - for:
      range: "{{ depth }}"
      iterate:
        - dense: "{{ width }}"
        - activation: tanh
  - dense: 1
  - activation: sigmoid
    name: above

loss:
  - target: above
    name: binary_crossentropy

train:
  data:
    - numpy_dict: train.npz
  provider:
    batch_size: 64
  optimizer:
    name: adam
    learning_rate: 3e-2
    decay: 2e-3
  epochs: 300
  weights: best.w
  log: log

validate:
  data:
    - numpy_dict: validate.npz
  weights: best.w

test:
  data:
    - numpy_dict: test.npz
  weights: best.w

evaluate:
  data:
    - numpy_dict: evaluate.npz
  weights: best.w
  destination: results.pkl
