# maps, train and eval receive DATA, MAPS, SCANS, TASK, RUN and SPLIT as flags only if you set them, so that a default
# never overrides the settings of a run or of a config file.
DATA ?= data
TASK ?= r2r
RUN ?= runs/$(TASK)
OUT ?= out
JOB ?= maps
ADDRESS ?= http://127.0.0.1:8265
MINUTES ?= 15
CAPTION_MAPS ?= out/caption-maps
BUILDING_MAPS ?= out/building-maps
SEEDS ?= 3
PYTHON ?= python3
# The interpreter that creates .venv. The system's python3 may be too new for Ray and h5py.
VENV_PYTHON = $(if $(filter file,$(origin PYTHON)),python$(shell cat .python-version),$(PYTHON))
# PRESET names a preset, and ARGS contains any other flags.
FLAGS = $(if $(PRESET),--preset $(PRESET)) $(ARGS)

# Quote a variable as one shell argument. Make expands it only if it contains $(…). gsvln expands ~ and $NAME.
REFERENCE := $$(
quoted = '$(subst ','\'',$(if $(findstring $(REFERENCE),$(value $1)),$($1),$(value $1)))'
is_given = $(filter-out file undefined,$(origin $1))
# Expand to the flag $1 with the value of the variable $2, if the user has set that variable.
if_given = $(if $(call is_given,$2),$1 $(call quoted,$2))

# Use the active environment if gsvln is installed in it. -I excludes the checkout from sys.path.
ifeq ($(shell $(PYTHON) -I -c "import gsvln; print('yes')" 2>/dev/null),yes)
PY := $(PYTHON)
else
PY := .venv/bin/python
READY := .venv/.installed
endif

.PHONY: install demo maps train eval submit docs test test-slow lint gpu-check bench-maps bench-objects bench-captions bench-buildings bench-navigator

install: .venv/.installed

.venv/.installed: pyproject.toml .python-version
	@$(VENV_PYTHON) -V || { echo "gsvln needs $(VENV_PYTHON). Install it, name it with PYTHON=, or use environment.yml."; exit 1; }
	.venv/bin/python -V 2>/dev/null | grep -qxF "$$($(VENV_PYTHON) -V)" || $(VENV_PYTHON) -m venv --clear .venv
	.venv/bin/python -m pip install -e '.[dev]'
	touch $@

demo: $(READY)
	$(PY) -m gsvln demo --out $(call quoted,OUT)/demo

PATH_FLAGS = $(call if_given,--data,DATA) $(call if_given,--maps,MAPS)
JOB_maps = maps $(call if_given,--data,DATA) $(call if_given,--out,MAPS) $(call if_given,--scans,SCANS) $(FLAGS)
JOB_train = train $(PATH_FLAGS) $(call if_given,--task,TASK) $(call if_given,--run,RUN) $(FLAGS)
JOB_eval = eval $(if $(call is_given,RUN)$(call is_given,TASK),--run $(call quoted,RUN)) $(call if_given,--split,SPLIT) $(PATH_FLAGS) $(ARGS)

maps train eval: $(READY)
	$(PY) -m gsvln $(JOB_$@)

submit: $(READY)
	$(PY) -m gsvln submit --address $(call quoted,ADDRESS) -- $(or $(JOB_$(JOB)),$(error JOB must be maps, train or eval))

docs: $(READY)
	$(PY) -m gsvln.jobs.cli.reference docs/reference.md

test: $(READY)
	$(PY) -m pytest -m "not slow" $(ARGS)

test-slow: $(READY)
	$(PY) -m pytest -m slow $(ARGS)

lint: $(READY)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c "from importlinter.cli import lint_imports; raise SystemExit(lint_imports())"

# Never installs, so that it runs on a node without a network.
gpu-check:
	$(if $(wildcard $(READY)),$(PY),$(PYTHON)) -m benchmarks.gpu_check --out $(call quoted,OUT)/gpu-check.md $(ARGS)

bench-maps: $(READY)
	$(PY) -m benchmarks.maps --samples $(call quoted,DATA) --out $(call quoted,OUT)/bench-maps $(ARGS)

bench-objects: $(READY)
	$(PY) -m benchmarks.objects --samples $(call quoted,DATA) --out $(call quoted,OUT)/bench-objects $(ARGS)

bench-captions: $(READY)
	$(PY) -m benchmarks.captions --data $(call quoted,DATA) --maps $(call quoted,CAPTION_MAPS) --out $(call quoted,OUT) --minutes $(MINUTES) --task $(TASK) $(FLAGS)

bench-buildings: $(READY)
	$(PY) -m benchmarks.buildings --data $(call quoted,DATA) --captions $(call quoted,CAPTION_MAPS) --maps $(call quoted,BUILDING_MAPS) --out $(call quoted,OUT) --seeds $(SEEDS) --minutes $(MINUTES) --task $(TASK) $(FLAGS)

# DUET names a checkout of VLN-DUET to benchmark as a baseline.
bench-navigator: $(READY)
	$(PY) -m benchmarks.navigator --data $(call quoted,DATA) --out $(call quoted,OUT)/bench-navigator $(if $(DUET),--duet $(call quoted,DUET)) $(ARGS)
