// The interface between Python and the native kernels.
//
// cffi reads this file too, so it is plain C with no preprocessor directives. C++ includes it
// through interface.h.

// Python packs weights and KV by these sizes. formats.h describes panels, and product.h strips.
enum { kAbiPanelColumns = 16, kAbiStripColumns = 32 };

enum {
  kFloat32Format,
  kFloat16Format,
  kBFloat16Format,
  kFloat8Format,    // for KV only
  kInt8PairFormat,  // for weights only. The two differ in their instructions, not their results
  kInt8QuadFormat
};

typedef struct {
  const void* panels;  // whole strips. When gated, a strip is a gate panel and its up panel
  const float* bias;   // one per stored column, or null
  int32_t format, inputs, outputs, gated;
} Matrix;

// See pool.h.
typedef struct {
  void* data;
  int64_t tiles;
  int32_t format, heads, kv_heads, head_dim;
  int32_t value_dim;  // head_dim, rounded up to whole strips
  int32_t page_tiles;
  const float *key_scales, *value_scales;  // [layer][KV head], for kFloat8Format
} PoolLayout;

// See attention.h.
typedef struct {
  int32_t first_entry, entries;  // its query tokens, in Step::entry_tokens
  int32_t sequence;              // whose page table
  int32_t start, stop;           // positions; start is on a tile's edge
} Piece;

typedef struct {
  const Piece* pieces;
  const int32_t* entry_tokens;   // [entries]
  const int32_t* token_entries;  // [entries], grouped by token
  const int32_t* token_starts;   // [tokens + 1], into token_entries
  const int32_t* positions;      // [tokens]
  const int64_t* slots;          // [tokens]
  const int32_t* page_tables;
  int32_t piece_count, tokens, table_width;
} Step;

typedef struct {
  const float *query_weight, *key_weight;  // null when the model has none
  float eps;
} HeadNorm;

typedef struct {
  const float *cos, *sin;  // [tokens][head_dim / 2]
} Rotary;

// A program is a list of the operations of kernels/ops.py. See program.h.

// Where a value's rows are kept: in a tensor of the caller's, or in scratch memory that holds all
// of the step's rows, those of one block, or the one row that a thread is working on.
enum { kInTensor, kForStep, kForBlock, kForThread, kStorageKinds };

typedef struct {
  int32_t storage, slot;
  int32_t width;  // 0 for an input that the operation does not have
} Place;

enum { kAddNorm, kScale, kSelectRows, kAttend, kMatmul, kWriteKV };

typedef struct {
  int32_t kind;
  Place input, second_input, output;
  const Matrix *matrix, *next_matrix;  // kMatmul. The next one is prefetched
  const float* weight;                 // kAddNorm
  float eps;                           // kAddNorm
  float factor;                        // kScale, kAttend
  int32_t layer;                       // kAttend, kWriteKV
  int32_t rotary;                      // kWriteKV: an index into the call's rotaries
  HeadNorm head_norm;                  // kWriteKV
} Operation;

typedef struct {
  int32_t start, stop;  // in Program::operations
  int32_t is_sampled;   // its rows are the sampled tokens, not all of the step's
} Stage;

typedef struct {
  const Operation* operations;
  const Stage* stages;
  int32_t stage_count;
  int32_t slots[kStorageKinds], slot_width[kStorageKinds];  // of scratch memory
  int32_t most_inputs;                                      // of any matrix
  int64_t most_weights;                                     // of any matrix of a layer
} Program;

// setup.py's checksum of the files in this folder.
int kvgrove_source(void);
// How many of AVX2, AVX-512, BF16 and AMX this CPU and its system allow. Ask the portable build.
int kvgrove_cpu_level(void);
int kvgrove_has_vnni(void);
int kvgrove_threads(void);

int64_t kvgrove_int8_bytes(const Matrix* matrix);
void kvgrove_fill_int8(const Matrix* matrix, const float* rows, const float* bias, int first,
                       int count);
void kvgrove_read_int8(const Matrix* matrix, const int32_t* rows, int count, float* out);

// The single operations of kernels/interface.py.
void kvgrove_linear(const Matrix* matrix, const float* x, int rows, float* out);
void kvgrove_add_norm(float* residual, const float* update, const float* weight, float eps,
                      int rows, int width, float* out);
void kvgrove_rotate_and_write(const PoolLayout* layout, const Step* step, int layer, float* qkv,
                              const Rotary* rotary, const HeadNorm* norm, float* queries);
void kvgrove_attend(const PoolLayout* layout, const Step* step, int layer, const float* queries,
                    float scale, float* out);

// `tensors` are those of kInTensor, by their slots. `sample_rows` has no token twice.
void kvgrove_run(const Program* program, const PoolLayout* layout, const Step* step,
                 float* const* tensors, const Rotary* rotaries, const int64_t* sample_rows,
                 int samples);
