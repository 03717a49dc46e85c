// A stand-in for NVIDIA's driver, for tests on machines with no GPU.
//
// It checks the order of calls, launch geometry, argument sizes (against the real cubin) and every
// address. Work on a stream runs only when something waits for it, so a missing wait gives a wrong
// result, and so does a missing edge in a graph, whose nodes run in any order that its edges allow.
// A kernel is run by its twin: the same source, compiled for the CPU with twin.h.
#include <dlfcn.h>
#include <elf.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <vector>

using std::string;
using Address = unsigned long long;
using Work = std::function<void()>;
struct Dim { unsigned x, y, z; };

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101,
       INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NO_BINARY = 209, INVALID_HANDLE = 400,
       NOT_FOUND = 500, NOT_READY = 600, OUT_OF_RESOURCES = 701 };

struct Function { void (*twin)(const char *); bool waits; size_t bytes; unsigned most = 1024, most_shared = 49152; };
struct Module { std::map<string, Function> functions; };
struct Node { Work work; size_t needs; std::vector<size_t> next; };
struct Graph { std::vector<Node> nodes; unsigned runs = 0; };
struct KernelNode { Function *function; Dim grid, block; unsigned shared; void **parameters, **extra; };
struct Stream {
  bool blocking = true;
  std::deque<Work> queue;
  size_t queued = 0, done = 0;
  void push(Work work) { queue.push_back(work), queued++; }
  void run_to(size_t mark) {
    while (done < mark) { Work work = queue.front(); queue.pop_front(), done++; work(); }
  }
};
struct Event { Stream *stream = nullptr; size_t mark = 0; bool timing = true; };

static const size_t GUARD = 256, STACK = 256 * 1024;
static const unsigned char POISON = 0xFF;  // NaN, as floats
static bool started, retained;
static int architecture = 90, primary;
static size_t total = size_t(1) << 32, used;
static thread_local std::vector<void *> contexts;
static std::map<Address, size_t> allocations, locked;
static std::set<void *> live;
static std::vector<Stream *> streams;
static std::map<string, string> twins;  // cubin -> library
static std::map<string, long> counts, fail_at, fail_with, fail_times;
static string complaints;

static int complain(int code, const string &text) { complaints += text + "\n"; return code; }

static int enter(const char *name, bool needs_context) {
  if (!started) return complain(NOT_INITIALIZED, string(name) + " came before cuInit");
  if (needs_context && contexts.empty()) return complain(INVALID_CONTEXT, string(name) + " had no context");
  long past = ++counts[name] - fail_at[name];
  return fail_at[name] && past >= 0 && past < fail_times[name] ? fail_with[name] : OK;
}
#define ENTER(needs_context) if (int code = enter(__func__, needs_context)) return code
#define REQUIRE(test, code) if (!(test)) return complain(code, string(__func__) + ": not " #test)

template <class T> static T *made(T *object) { return live.insert(object), object; }

static bool inside(const std::map<Address, size_t> &blocks, Address start, size_t bytes) {
  auto next = blocks.upper_bound(start);
  return next != blocks.begin() && (--next, start + bytes <= next->first + next->second);
}

static void finish_all(bool only_blocking) {
  for (Stream *stream : streams)
    if (stream->blocking || !only_blocking) stream->run_to(stream->queued);
}

static int submit(Stream *stream, Work work) {
  if (!stream) return finish_all(true), work(), OK;
  REQUIRE(live.count(stream), INVALID_HANDLE);
  return stream->push(work), OK;
}

static void check_guards(Address start, size_t bytes) {
  for (size_t at = 0; at < GUARD; at++)
    if (((unsigned char *)start)[bytes + at] != POISON || ((unsigned char *)start)[-1 - at] != POISON)
      return (void)complain(0, "a kernel wrote outside its buffer");
}

// The threads of a warp take turns, each until its next barrier or shuffle, and a warp goes as far
// as it can before the next one starts. swapcontext would make a system call at each turn, so a
// context only starts a fiber, which then serves every block. A GPU promises no order, so every
// other block takes its threads from last to first, and every other launch its blocks.
static const unsigned WARP = 32;
static jmp_buf scheduler, fibers[1024];
static bool ended[1024], waiting[1024], last_thread_first, last_block_first;
static unsigned turn, block_size;
static std::vector<unsigned> at_barrier[16], in_warp[1024 / WARP];
static const Function *running;
static const char *arguments;
static const unsigned MOST_SHARED = 232448;
alignas(16) static unsigned char dynamic_shared[GUARD + MOST_SHARED + GUARD];

static void suspend() { if (!_setjmp(fibers[turn])) _longjmp(scheduler, 1); }

static void release(std::vector<unsigned> &threads) {
  for (unsigned thread : threads) waiting[thread] = false;
  threads.clear();
}

static void meet(std::vector<unsigned> &threads, unsigned count) {
  threads.push_back(turn), waiting[turn] = true;
  if (threads.size() == count) release(threads);
  suspend();
}

extern "C" {
Dim threadIdx, blockIdx, blockDim, gridDim;

unsigned char *stand_in_dynamic_shared() { return dynamic_shared + GUARD; }
unsigned stand_in_thread() { return turn; }
void stand_in_yield() { meet(in_warp[turn / WARP], std::min(WARP, block_size - turn / WARP * WARP)); }
void stand_in_meet(unsigned mask) {
  if (!(mask >> turn % WARP & 1)) complain(0, "a thread is not in its own mask"), abort();
  meet(in_warp[turn / WARP], __builtin_popcount(mask));
}
void stand_in_barrier(unsigned number, unsigned count) {  // a count of 0 is the whole block
  if (number >= 16 || count % WARP) complain(0, "there is no such barrier"), abort();
  meet(at_barrier[number], count ? count : block_size);
}
void stand_in_pointer(Address at) {
  if (!inside(allocations, at, 1)) complain(0, "a kernel was given memory that is not allocated"), abort();
}
}

static void run_thread() { running->twin(arguments), ended[turn] = true; }
static void fiber() { for (;;) suspend(), run_thread(); }
static void resume() { if (!_setjmp(scheduler)) _longjmp(fibers[turn], 1); }

static void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK), 0, STACK};
  makecontext(&context, fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// One turn for each thread of a warp that can go on. Says whether any could.
static bool advance(unsigned warp) {
  bool moved = false;
  for (unsigned lane = 0; lane < WARP; lane++) {
    turn = warp * WARP + (last_thread_first ? WARP - 1 - lane : lane);
    if (turn >= block_size || ended[turn] || waiting[turn]) continue;
    threadIdx = {turn % blockDim.x, turn / blockDim.x % blockDim.y, turn / blockDim.x / blockDim.y};
    running->waits ? resume() : run_thread();
    moved = true;
  }
  return moved;
}

static void run_block(unsigned count) {
  static unsigned started;
  while (running->waits && started < count) turn = started++, start_fiber();
  memset(ended, 0, block_size = count);
  while (memchr(ended, 0, count)) {
    bool moved = false;
    for (unsigned n = 0, warps = (count + WARP - 1) / WARP; n < warps; n++)
      while (advance(last_thread_first ? warps - 1 - n : n)) moved = true;
    if (moved) continue;
    complain(0, "only some threads of a block reached a barrier, or of a warp a shuffle");
    for (auto &threads : at_barrier) release(threads);
    for (auto &threads : in_warp) release(threads);
  }
}

static int most_shared() { return architecture == 90 ? MOST_SHARED : architecture == 80 ? 166912 : 101376; }

static int prepare(const KernelNode &node, Work &work) {
  Function *function = node.function;
  Dim grid = node.grid, block = node.block;
  void **extra = node.extra;
  REQUIRE(live.count(function), INVALID_HANDLE);
  REQUIRE(grid.x && grid.y && grid.z && grid.x < 1u << 31 && grid.y < 65536 && grid.z < 65536, INVALID_VALUE);
  REQUIRE(block.x && block.y && block.z && block.z <= 64 && block.x * block.y * block.z <= function->most, INVALID_VALUE);
  REQUIRE(!node.parameters && extra[0] == (void *)1 && extra[2] == (void *)2 && !extra[4], INVALID_VALUE);
  REQUIRE(node.shared <= function->most_shared, INVALID_VALUE);
  REQUIRE(*(size_t *)extra[3] == function->bytes, OUT_OF_RESOURCES);
  work = [=, shared = node.shared, packed = string((char *)extra[1], function->bytes)] {
    running = function, arguments = packed.data(), gridDim = grid, blockDim = block;
    last_block_first = !last_block_first;
    for (size_t n = 0, blocks = size_t(grid.x) * grid.y * grid.z; n < blocks; n++) {
      size_t at = last_block_first ? blocks - 1 - n : n;
      last_thread_first = last_block_first != n % 2;
      blockIdx = {unsigned(at % grid.x), unsigned(at / grid.x % grid.y), unsigned(at / grid.x / grid.y)};
      memset(dynamic_shared, POISON, shared + 2 * GUARD);
      run_block(block.x * block.y * block.z);
      check_guards((Address)stand_in_dynamic_shared(), shared);
    }
  };
  return OK;
}

// Of the nodes that are ready, the one that was added last goes first; in every other run, any one.
static void run_graph(Graph &graph) {
  std::minstd_rand random(++graph.runs);
  std::vector<size_t> needs;
  std::set<size_t> ready;
  for (Node &node : graph.nodes) {
    if (!node.needs) ready.insert(needs.size());
    needs.push_back(node.needs);
  }
  while (!ready.empty()) {
    size_t at = *std::prev(ready.end(), graph.runs % 2 ? 1 : 1 + random() % ready.size());
    ready.erase(at), graph.nodes[at].work();
    for (size_t next : graph.nodes[at].next)
      if (!--needs[next]) ready.insert(next);
  }
}

// The size of the parameters and the launch bound, from a kernel's .nv.info section.
static void read_info(const unsigned char *at, const unsigned char *end, Function &function) {
  const int SIZED = 4, MAX_THREADS = 0x05, PARAMETER_BYTES = 0x19;
  while (at < end) {
    unsigned value = *(const uint16_t *)(at + 2);
    if (at[1] == PARAMETER_BYTES) function.bytes = value;
    if (at[1] == MAX_THREADS) function.most = *(const uint32_t *)(at + 4);
    at += 4 + (at[0] == SIZED ? value : 0);
  }
}

extern "C" {
void stand_in_twin(const char *cubin, size_t bytes, const char *path) { twins[string(cubin, bytes)] = path; }
void stand_in_configure(int sm, size_t bytes) { architecture = sm, total = bytes; }
void stand_in_fail(const char *name, long nth, int code, long times) {
  fail_at[name] = nth ? counts[name] + nth : 0, fail_with[name] = code, fail_times[name] = times;
}
size_t stand_in_used() { return used; }
long stand_in_count(const char *name) { return counts[name]; }
const char *stand_in_complaints() {
  static string taken;
  for (auto [start, bytes] : allocations) check_guards(start, bytes);
  if (!contexts.empty()) complain(0, "a context was left current");
  taken = complaints, complaints.clear();
  return taken.c_str();
}

int cuInit(unsigned) { return started = true, OK; }
int cuDriverGetVersion(int *version) { return *version = 13000, OK; }
int cuGetErrorString(int code, const char **text) { return *text = code == OUT_OF_MEMORY ? "out of memory" : "error", OK; }
int cuGetExportTable(const void **table, const void *) { return *table = nullptr, NOT_FOUND; }  // NVRTC asks
int cuDeviceGetCount(int *count) { ENTER(false); return *count = 1, OK; }
int cuDeviceGet(int *device, int index) { ENTER(false); REQUIRE(index == 0, INVALID_DEVICE); return *device = 0, OK; }
int cuDeviceGetName(char *name, int room, int) { ENTER(false); return strncpy(name, "Stand-in", room), OK; }
int cuDeviceTotalMem_v2(size_t *bytes, int) { ENTER(false); return *bytes = total, OK; }
int cuDeviceGetAttribute(int *value, int number, int) {
  ENTER(false);
  std::map<int, int> known = {{1, 1024}, {5, 2147483647}, {8, 49152}, {10, 32}, {12, 65536}, {16, 20}, {18, 0},
                              {75, architecture / 10}, {76, architecture % 10}, {97, most_shared()}};
  REQUIRE(known.count(number), INVALID_VALUE);
  return *value = known[number], OK;
}
int cuDeviceComputeCapability(int *major, int *minor, int) { return *major = architecture / 10, *minor = architecture % 10, OK; }
int cuDevicePrimaryCtxRetain(void **context, int) { ENTER(false); return retained = true, *context = &primary, OK; }
int cuDevicePrimaryCtxRelease_v2(int) { return OK; }
int cuCtxPushCurrent_v2(void *context) {
  ENTER(false);
  REQUIRE(retained && context == &primary, INVALID_CONTEXT);
  return contexts.push_back(context), OK;
}
int cuCtxPopCurrent_v2(void **context) {
  ENTER(true);
  if (context) *context = contexts.back();
  return contexts.pop_back(), OK;
}
int cuCtxSynchronize() { ENTER(true); return finish_all(false), OK; }
int cuPointerGetAttribute(int *value, int number, Address at) {
  ENTER(true);
  REQUIRE(number == 9 && inside(allocations, at, 1), INVALID_VALUE);  // the device's number
  return *value = 0, OK;
}
int cuCtxGetDevice(int *device) { ENTER(true); return *device = 0, OK; }

int cuMemGetInfo_v2(size_t *free, size_t *all) { ENTER(true); return *free = used < total ? total - used : 0, *all = total, OK; }
int cuMemAlloc_v2(Address *address, size_t bytes) {
  ENTER(true);
  REQUIRE(bytes > 0, INVALID_VALUE);
  if (used + bytes > total) return OUT_OF_MEMORY;
  void *block = aligned_alloc(GUARD, (bytes / GUARD + 3) * GUARD);
  *address = (Address)memset(block, POISON, bytes + 2 * GUARD) + GUARD;
  return used += allocations[*address] = bytes, OK;
}
int cuMemFree_v2(Address address) {
  ENTER(true);
  REQUIRE(allocations.count(address), INVALID_VALUE);
  finish_all(false), check_guards(address, allocations[address]);
  return used -= allocations[address], allocations.erase(address), free((char *)address - GUARD), OK;
}
int cuMemHostAlloc(void **host, size_t bytes, unsigned) { ENTER(true); return locked[(Address)(*host = malloc(bytes))] = bytes, OK; }
int cuMemFreeHost(void *host) {
  ENTER(true);
  REQUIRE(locked.count((Address)host), INVALID_VALUE);
  return finish_all(false), locked.erase((Address)host), free(host), OK;
}
int cuMemcpyHtoDAsync_v2(Address target, const char *host, size_t bytes, Stream *stream) {
  ENTER(true);
  REQUIRE(inside(allocations, target, bytes), INVALID_VALUE);
  if (inside(locked, (Address)host, bytes)) return submit(stream, [=] { memcpy((void *)target, host, bytes); });
  return submit(stream, [=, copy = string(host, bytes)] { memcpy((void *)target, copy.data(), bytes); });
}
int cuMemcpyDtoHAsync_v2(void *host, Address source, size_t bytes, Stream *stream) {
  ENTER(true);
  REQUIRE(inside(allocations, source, bytes), INVALID_VALUE);
  return submit(stream, [=] { memcpy(host, (void *)source, bytes); });
}
int cuMemcpyDtoDAsync_v2(Address target, Address source, size_t bytes, Stream *stream) {
  ENTER(true);
  REQUIRE(inside(allocations, target, bytes) && inside(allocations, source, bytes), INVALID_VALUE);
  return submit(stream, [=] { memcpy((void *)target, (void *)source, bytes); });
}

int cuStreamCreate(Stream **stream, unsigned flags) {
  ENTER(true);
  return streams.push_back(*stream = made(new Stream{flags == 0})), OK;
}
int cuStreamDestroy_v2(Stream *stream) { ENTER(true); REQUIRE(live.erase(stream), INVALID_HANDLE); return OK; }
int cuStreamSynchronize(Stream *stream) {
  ENTER(true);
  REQUIRE(live.count(stream), INVALID_HANDLE);
  return stream->run_to(stream->queued), OK;
}
int cuEventCreate(Event **event, unsigned flags) { ENTER(true); return *event = made(new Event{nullptr, 0, !(flags & 2)}), OK; }
int cuEventDestroy_v2(Event *event) { ENTER(true); REQUIRE(live.erase(event), INVALID_HANDLE); return OK; }
int cuEventRecord(Event *event, Stream *stream) {
  ENTER(true);
  REQUIRE(live.count(event) && live.count(stream), INVALID_HANDLE);
  return event->stream = stream, event->mark = stream->queued, OK;
}
int cuEventSynchronize(Event *event) {
  ENTER(true);
  REQUIRE(live.count(event), INVALID_HANDLE);
  if (event->stream) event->stream->run_to(event->mark);
  return OK;
}
int cuStreamWaitEvent(Stream *stream, Event *event, unsigned) {
  ENTER(true);
  REQUIRE(live.count(event) && event->stream, INVALID_HANDLE);
  return submit(stream, [then = *event] { then.stream->run_to(then.mark); });
}
int cuEventElapsedTime_v2(float *milliseconds, Event *start, Event *end) {
  ENTER(true);
  REQUIRE(start->timing && end->timing && start->stream && end->stream, INVALID_HANDLE);
  REQUIRE(end->stream->done >= end->mark, NOT_READY);
  return *milliseconds = 1e-3f * (end->mark - start->mark), OK;  // a microsecond for each launch
}
int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) { return cuEventElapsedTime_v2(milliseconds, start, end); }

int cuModuleLoadData(Module **module, const char *image) {
  ENTER(true);
  auto *header = (const Elf64_Ehdr *)image;
  REQUIRE(!memcmp(image, ELFMAG, SELFMAG) && header->e_machine == EM_CUDA, INVALID_IMAGE);
  int built_for = (header->e_ident[EI_ABIVERSION] < 8 ? header->e_flags : header->e_flags >> 8) & 0xFF;
  REQUIRE(built_for == architecture, NO_BINARY);
  void *library = nullptr;
  for (auto &[cubin, path] : twins)
    if (!memcmp(cubin.data(), image, sizeof *header) && !memcmp(cubin.data(), image, cubin.size()))
      library = dlopen(path.c_str(), RTLD_NOW);
  REQUIRE(library, INVALID_IMAGE);
  *module = made(new Module);
  auto *sections = (const Elf64_Shdr *)(image + header->e_shoff);
  for (auto *section = sections; section < sections + header->e_shnum; section++) {
    string name = image + sections[header->e_shstrndx].sh_offset + section->sh_name;
    if (name.rfind(".nv.info.", 0)) continue;
    Function &function = (*module)->functions[name = name.substr(9)];
    function.twin = (void (*)(const char *))dlsym(library, ("twin_" + name).c_str());
    function.waits = *(bool *)dlsym(library, "waits");
    auto *info = (const unsigned char *)image + section->sh_offset;
    read_info(info, info + section->sh_size, function);
  }
  return OK;
}
int cuModuleLoadDataEx(Module **module, const char *image, unsigned count, int *options, void **values) {
  for (unsigned at = 0; at < count; at++)
    if (options[at] == 4 || options[at] == 6) values[at] = nullptr;  // the logs are empty
  return cuModuleLoadData(module, image);
}
int cuModuleUnload(Module *module) {
  ENTER(true);
  REQUIRE(live.erase(module), INVALID_HANDLE);
  for (auto &[name, function] : module->functions) live.erase(&function);
  return OK;
}
int cuModuleGetFunction(Function **function, Module *module, const char *name) {
  ENTER(true);
  REQUIRE(live.count(module), INVALID_HANDLE);
  if (!module->functions.count(name)) return NOT_FOUND;
  return *function = made(&module->functions[name]), OK;
}
int cuFuncSetBlockShape(Function *, int, int, int) { return OK; }  // pycuda calls it before a launch
int cuFuncSetAttribute(Function *function, int number, int value) {  // only its dynamic shared memory
  ENTER(true);
  REQUIRE(live.count(function) && number == 8 && value <= most_shared(), INVALID_VALUE);
  return function->most_shared = value, OK;
}
int cuFuncGetAttribute(int *value, int number, Function *function) {
  ENTER(true);
  REQUIRE(live.count(function) && number == 0, INVALID_VALUE);
  return *value = function->most, OK;
}

int cuLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, Stream *stream, void **parameters, void **extra) {
  ENTER(true);
  Work work;
  int code = prepare({function, {gx, gy, gz}, {bx, by, bz}, shared, parameters, extra}, work);
  return code ? code : submit(stream, work);
}

int cuGraphCreate(Graph **graph, unsigned flags) { ENTER(true); REQUIRE(!flags, INVALID_VALUE); return *graph = made(new Graph), OK; }
// A node's handle is its number, from 1.
int cuGraphAddKernelNode_v2(size_t *handle, Graph *graph, const size_t *after, size_t count, const KernelNode *node) {
  ENTER(true);
  REQUIRE(live.count(graph), INVALID_HANDLE);
  std::set<size_t> distinct(after, after + count);
  REQUIRE(distinct.size() == count, INVALID_VALUE);
  for (size_t earlier : distinct) REQUIRE(earlier - 1 < graph->nodes.size(), INVALID_VALUE);
  Work work;
  if (int code = prepare(*node, work)) return code;
  for (size_t earlier : distinct) graph->nodes[earlier - 1].next.push_back(graph->nodes.size());
  return graph->nodes.push_back({work, count}), *handle = graph->nodes.size(), OK;
}
int cuGraphInstantiateWithFlags(Graph **ready, Graph *graph, unsigned long long) {
  ENTER(true);
  REQUIRE(live.count(graph) && !graph->nodes.empty(), INVALID_VALUE);
  return *ready = made(new Graph(*graph)), OK;
}
int cuGraphLaunch(Graph *graph, Stream *stream) {
  ENTER(true);
  REQUIRE(live.count(graph), INVALID_HANDLE);
  return submit(stream, [=] { run_graph(*graph); });
}
int cuGraphDestroy(Graph *graph) { ENTER(true); REQUIRE(live.erase(graph), INVALID_HANDLE); return OK; }
int cuGraphExecDestroy(Graph *graph) { ENTER(true); REQUIRE(live.erase(graph), INVALID_HANDLE); return OK; }

// cuda-bindings finds every function through this one.
int cuGetProcAddress_v2(const char *name, void **function, int, unsigned long long, int *) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (string(name) + "_v2").c_str());
  return *function = *function ? *function : dlsym(self, name), OK;
}
}
