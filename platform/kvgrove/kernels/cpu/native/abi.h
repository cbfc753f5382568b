// The interface between Python and the native kernels.
//
// cffi reads this file too, so it is plain C with no preprocessor directives. C++ includes it
// through interface.h.

// Python packs weights and KV by these sizes. formats.h describes panels, and matmul.h strips.
enum { kAbiPanelColumns = 16, kAbiStripColumns = 32 };

enum {
  kFloat32Format,
  kFloat16Format,
  kBFloat16Format,
  kFloat8Format,    // for KV only
  kInt8PairFormat,  // the two differ in their instructions, not their results
  kInt8QuadFormat
};

enum { kSilu, kGelu, kSigmoid, kSoftplus, kRelu, kIdentity, kClampedSwiGlu };

typedef struct {
  int32_t activation;
  float alpha, limit;  // kClampedSwiGlu
} Glu;

enum { kNotPacked, kUint4, kUint8, kFp4, kFp8 };

// kPanelScales is one float32 for all the columns of a panel.
enum { kFloat32Scales, kFloat16Scales, kBFloat16Scales, kE4M3Scales, kE8M0Scales, kPanelScales };

// See packed.h.
typedef struct {
  int32_t element, scale_type;
  int32_t groups, group_blocks;
  float zero;  // where a strip has no zeros
  // In bytes. A start of 0 marks a part that the strips do not have.
  int64_t strip_bytes, scales_start, zeros_start, column_scales_start;
  int32_t run_inputs;  // activations are rounded to 8 bits in runs of so many. 0 for never
  int32_t dot_format;  // the int8 format whose instructions then multiply
} Packing;

typedef struct {
  const void* panels;  // whole strips. When gated, a strip is a gate panel and its up panel
  const float* bias;   // one per stored column, or null
  int32_t format;      // of a packed matrix: the one that it is dequantised to
  int32_t inputs, outputs, gated;
  Glu glu;
  Packing packing;
  int32_t int4_strips;  // of an int8 format: so many of the first strips are stored in 4 bits
} Matrix;

// See ops.Route.
typedef struct {
  int32_t top_k, uses_sigmoid, normalizes, groups, top_groups;
  float scale;
  const float *selection_bias, *expert_scales;  // or null
} Router;

typedef struct {
  const Matrix *const *gate_ups, *const *downs;  // [count]
  int32_t first_expert, count;
  int32_t self_gate;  // the activation by which an expert's hidden row gates itself, or -1
} ExpertLayer;

// See pool.h.
typedef struct {
  void* data;
  int64_t page_stride;  // in bytes
  int32_t format, heads, kv_heads, head_dim;
  int32_t key_dim;    // head_dim, but for int8 rounded up to whole blocks
  int32_t value_dim;  // head_dim, rounded up to whole strips
  int32_t page_tiles, tile_bytes;
  int32_t window;                          // or 0
  const float *key_scales, *value_scales;  // [layer][KV head], for kFloat8Format
  const float* key_smoothing;              // [layer][KV head][head_dim], for int8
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
  int32_t norms_values;
} HeadNorm;

typedef struct {
  const float *cos, *sin;     // [tokens][pairs]
  const float* query_scales;  // [tokens], or null
  int32_t pairs;
} Rotary;

// See kernels/page_layout.py.
typedef struct {
  int32_t units, unit_floats, first_unit, units_per_page;
} StatePlace;

// See kernels/state.py.
typedef struct {
  float* memory;
  int64_t page_stride;       // in floats
  const StatePlace* places;  // by layer
  const int32_t *query_starts, *is_fresh, *commit_stops, *tables;
  const int32_t *save_starts, *save_stops, *save_tables;
  int32_t sequences, table_width;
} StateBatch;

// See ops.Convolve.
typedef struct {
  const float *weight, *bias;  // the bias may be null
  int32_t taps, activation;
} Convolution;

// See ops.Scan.
typedef struct {
  int32_t key_heads, value_heads, key_dim, value_dim;
  const float *a_log, *dt_bias;
  const float* skip;  // of Mamba-2, as are the limits. Null for the delta rule
  float least_dt, most_dt;
} Scan;

// A program is a list of the operations of kernels/ops.py. See program.h.

// Where a value's rows are kept: in a tensor of the caller's, or in scratch memory that holds all
// of the step's rows, those of one block, or the one row that a thread is working on.
enum { kInTensor, kForStep, kForBlock, kForThread, kStorageKinds };

typedef struct {
  int32_t storage, slot;
  int32_t width;  // 0 for an input that the operation does not have
} Place;

enum {
  kAddNorm,
  kNormColumns,
  kNormGroups,
  kAdd,
  kScale,
  kSoftCap,
  kGate,
  kSlice,
  kRoute,
  kSelectRows,
  kAttend,
  kExperts,
  kConvolve,
  kScan,
  kMatmul,
  kWriteKV
};

typedef struct {
  int32_t kind;
  Place input, second_input, output;
  const Matrix *matrix, *next_matrix;  // kMatmul. The next one is prefetched
  const float* weight;                 // the norms, and the sinks of kAttend
  float eps;                           // the norms
  float factor;                        // kScale, kSoftCap, kAttend
  int32_t start, columns;              // kNormColumns, kNormGroups, kSlice
  int32_t activation;                  // kGate
  int32_t group, layer;                // kAttend, kWriteKV. With a layer of -1 nothing is stored
  int32_t rotary;                      // kWriteKV: an index into the call's rotaries
  HeadNorm head_norm;                  // kWriteKV
  Router router;                       // kRoute
  const ExpertLayer* experts;          // kExperts
  int32_t state_layer;                 // kConvolve, kScan
  Convolution convolution;             // kConvolve
  Scan scan;                           // kScan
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
  int32_t widest_expert;                                    // of its inputs or outputs, or 0
  int64_t most_weights;                                     // of any matrix of a layer
} Program;

// builds.py's digest of the files in this folder.
const char* kvgrove_source(void);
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
                    float scale, const float* sinks, float* out);

// What a program reads of one step.
typedef struct {
  const PoolLayout* const* layouts;  // for each group of the KV cache, as are the steps
  const Step* const* steps;
  float* const* tensors;  // those of kInTensor, by their slots
  const Rotary* rotaries;
  const StateBatch* state;     // null if no operation is recurrent
  const int64_t* sample_rows;  // has no token twice
  int32_t groups, tokens, samples;
} Arguments;

void kvgrove_run(const Program* program, const Arguments* arguments);
