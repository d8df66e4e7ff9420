# Runs the CPU tests against other builds of the C core. Needs Linux on x86-64.
#   make sanitize   under AddressSanitizer and UBSan, with a stand-in for AMX
#   make arm        cross-compiled, under qemu-aarch64
#   make clang      built with Clang, warnings as errors
PYTHON ?= python3
ROOT := $(abspath ../..)
NATIVE := $(ROOT)/dllama/backends/cpu/native
BUILD := $(ROOT)/build/native
SOURCES := $(patsubst $(NATIVE)/%,%,$(wildcard $(NATIVE)/*.c $(NATIVE)/isa/*.c))
HEADERS := $(wildcard $(NATIVE)/*.h $(NATIVE)/*/*.h)
FLAGS := -std=gnu11 -ffp-contract=off -fno-math-errno -fvisibility=hidden -fPIC -pthread \
	-Wall -Wextra -Wno-unused-parameter -Wno-psabi -Werror
MAKEFLAGS += --jobs=2

sanitize_CC := gcc -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all \
	-fno-sanitize-address-use-after-scope -DUNROLLED=
sanitize_SOURCES := $(filter-out isa/portable.c isa/detect.c,$(SOURCES)) plain_tiles.c
arm_CC := aarch64-linux-gnu-gcc -O3
clang_CC := clang -O3

INTERPRETER := $(if $(findstring /,$(PYTHON)),$(firstword $(wildcard $(abspath $(PYTHON)) $(ROOT)/$(PYTHON)) $(PYTHON)),$(PYTHON))
PYTEST := $(INTERPRETER) -m pytest -q -p no:cacheprovider -m "not slow"
IN_ROOT := cd $(ROOT) && PYTHONPATH=tests/native:tests
PARITY := tests/backends/test_ops.py tests/backends/test_op_variants.py tests/backends/test_recurrent_ops.py \
	tests/backends/cpu/test_kernels.py tests/backends/cpu/test_fusion.py

.PHONY: builds sanitize arm clang max cortex-a76 cortex-a72

builds: $(addprefix $(BUILD)/,sanitize/library.so sanitize/slow_core sanitize/wakefulness sanitize/courses arm/library.so arm/relay)
# The interpreter leaks by design. Output is not captured, or a report would die with the process.
# A sanitizer sees AMX's accesses only in the stand-in, and avx-vnni is avx2 but for large batches.
# Fresh memory is filled with NaNs, so that reading what nothing wrote spoils a result every time.
sanitize: $(addprefix $(BUILD)/sanitize/,library.so slow_core wakefulness courses)
	ASAN_OPTIONS=detect_leaks=0 $(BUILD)/sanitize/slow_core
	ASAN_OPTIONS=detect_leaks=0 $(BUILD)/sanitize/wakefulness
	ASAN_OPTIONS=detect_leaks=0 $(BUILD)/sanitize/courses
	$(IN_ROOT) LIBRARY=$< ASAN_OPTIONS=detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=16777216 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		$(PYTEST) -p other_build -s $(PARITY) tests/backends/cpu/test_wire.py tests/backends/cpu/test_bind.py \
		tests/backends/cpu/test_routers.py tests/backends/cpu/test_tiles.py tests/backends/test_stream_ops.py tests/engine/test_sampling.py \
		tests/cluster/test_courier.py -k "(cpu or courier) and not amx and (not avx-vnni or extremes or batch)"

clang: $(BUILD)/clang/library.so
	$(IN_ROOT) LIBRARY=$< $(PYTEST) -p other_build $(PARITY) -k cpu

arm: max cortex-a76 cortex-a72

# i8mm changes only the products of large batches.
max: PARITY := tests/backends/cpu/test_kernels.py::test_int8_products_are_exact_at_the_extremes \
	tests/backends/cpu/test_kernels.py::test_results_do_not_depend_on_threads_or_on_the_batch
max: KERNELS := neon-i8mm
cortex-a76: KERNELS := neon-dot
cortex-a72: KERNELS := neon
max cortex-a76 cortex-a72: $(BUILD)/arm/library.so $(BUILD)/arm/relay
	$(IN_ROOT) KERNELS=$(KERNELS) \
		RELAY="qemu-aarch64 -cpu $@ -L /usr/aarch64-linux-gnu $(BUILD)/arm/relay $<" \
		$(PYTEST) -p emulated $(PARITY) -k cpu

$(BUILD)/arm/relay: relay.c
	@mkdir -p $(@D)
	$(arm_CC) $(FLAGS) $< -o $@ -ldl

$(BUILD)/sanitize/plain_tiles.o: plain_tiles.c $(NATIVE)/isa/portable.c $(NATIVE)/isa/detect.c $(HEADERS) Makefile
	@mkdir -p $(@D)
	@$(sanitize_CC) $(FLAGS) -I$(NATIVE) -c $< -o $@

$(BUILD)/sanitize/slow_core: slow_core.c $(BUILD)/sanitize/pool.o $(BUILD)/sanitize/system.o
	@$(sanitize_CC) $(FLAGS) -I$(NATIVE) $^ -o $@

$(BUILD)/sanitize/wakefulness: wakefulness.c $(NATIVE)/pool.c $(BUILD)/sanitize/system.o
	@$(sanitize_CC) $(FLAGS) -I$(NATIVE) $< $(BUILD)/sanitize/system.o -o $@

$(BUILD)/sanitize/courses: courses.c $(HEADERS) Makefile
	@mkdir -p $(@D)
	@$(sanitize_CC) $(FLAGS) -I$(NATIVE) $< -o $@

define LIBRARY_RULES
$(BUILD)/$(1)/%.o: $(NATIVE)/%.c $(HEADERS) Makefile
	@mkdir -p $$(@D)
	@$($(1)_CC) $(FLAGS) -c $$< -o $$@

$(BUILD)/$(1)/library.so: $(patsubst %.c,$(BUILD)/$(1)/%.o,$(or $($(1)_SOURCES),$(SOURCES)))
	@$($(1)_CC) $(FLAGS) -shared $$^ -o $$@ -lm
endef
$(foreach build,sanitize arm clang,$(eval $(call LIBRARY_RULES,$(build))))
