"""C++ that reads tensors for the checks before a launch, with no header of torch or Python.

It holds nothing about any optimizer. A `PointerTable` describes its columns to it, and it answers which
rows are not as described. `runtime/checks.py` has the same functions in Python.
"""

from optim_compile.lowerings.ir.packing import BLOCK

# Other libraries' functions arrive as pointers, so that it needs no header and links against nothing.
SOURCE = (
    f"const long long CODE_BLOCK = {BLOCK};\n"
    + """\
typedef long long i64;
typedef __PTRDIFF_TYPE__ Size;
typedef char Object;
struct Method { const char* name; Object* (*function)(Object*, Object**, Size); int flags; const char* doc; };
struct Buffer { void* data; Object* owner; Size bytes, rest[10]; };
template <class T> using Getter = int (*)(void* tensor, T* value);

static struct Imports {
  Object* (*new_list)(Size);
  Size (*list_size)(Object*);
  Object* (*list_item)(Object*, Size);
  int (*set_item)(Object*, Size, Object*);
  int (*append)(Object*, Object*);
  Object *(*dict_item)(Object*, Object*), *(*plain_dict_item)(Object*, Object*);
  int (*dict_next)(Object*, Size*, Object**, Object**);
  Size (*dict_size)(Object*);
  Object* (*attribute)(Object*, Object*);
  Object* (*new_number)(i64);
  void* (*as_address)(Object*);
  Object* (*new_bytes)(const char*, Size);
  void* (*bytes_data)(Object*);
  int (*open_buffer)(Object*, Buffer*, int);
  void (*close_buffer)(Buffer*);
  Object* (*pair)(Size, ...);
  void (*hold)(Object*), (*release)(Object*), (*clear_error)();
  Object* (*new_function)(Method*, Object*, Object*);
  int (*is_subtype)(Object*, Object*);
  Getter<i64> data_ptr;
  Getter<i64*> sizes, strides;
  Getter<int> device_index;
  Size (*element_size)(int dtype);
  Object *none, *yes, *no, *dict, *grad, *tensor, *parameter;
  // Torch has no C function for some of these fields, and a call for each would take five times as long.
  Size type_at, tensor_at, keys_at, dtype_at, dim_at, sizes_at, strides_at, offset_at, storage_at, bytes_at;
  Size counter_at, version_at, autograd_keys, ignored_keys, cpu_keys;
} f;

template <class T> static inline T& field(void* base, Size offset) { return *(T*)((char*)base + offset); }
template <class T> static inline T& of_tensor(Object* t, Size at) {
  return field<T>(field<void*>(t, f.tensor_at), at);
}
static inline Object* held(Object* object) { return f.hold(object), object; }

struct Span { i64 start, end; };
struct Geometry {
  i64 dim, *sizes, *strides;
  bool read(Object* t) {
    const i64 MOST_INLINE = 5;  // The places are known to hold up to this many dimensions.
    dim = of_tensor<i64>(t, f.dim_at);
    sizes = &of_tensor<i64>(t, f.sizes_at), strides = &of_tensor<i64>(t, f.strides_at);
    return dim <= MOST_INLINE || !(f.sizes(t + f.tensor_at, &sizes) || f.strides(t + f.tensor_at, &strides));
  }
  i64 product() const {
    i64 count = 1;
    for (i64 d = 0; d < dim; ++d) count *= sizes[d];
    return count;
  }
  // The number of elements from the first to the last, with any gaps.
  i64 extent() const {
    i64 last = 0;
    for (i64 d = 0; d < dim; ++d) {
      if (!sizes[d]) return 0;
      last += (sizes[d] - 1) * strides[d];
    }
    return last + 1;
  }
  bool is_contiguous() const {
    i64 expected = 1;
    bool is_so = true;
    for (i64 d = dim; d--; expected *= sizes[d]) is_so &= sizes[d] == 1 || strides[d] == expected;
    return is_so || !expected;
  }
  bool is_channels_last() const {
    i64 expected = 1;
    const int order[] = {1, 3, 2, 0};
    for (int k = 0; dim == 4 && k < 4; expected *= sizes[order[k++]])
      if (sizes[order[k]] != 1 && strides[order[k]] != expected) return false;
    return dim == 4;
  }
  bool is_dense() const {
    for (i64 expected = 1, count = product(), d; expected < count; expected *= sizes[d]) {
      for (d = 0; d < dim && (sizes[d] == 1 || strides[d] != expected);) ++d;
      if (d == dim) return false;
    }
    return true;
  }
  bool is_laid_out_as(const Geometry& lead, bool is_empty) const {
    bool is_so = dim == lead.dim;
    for (i64 d = 0; is_so && d < dim; ++d)
      is_so = sizes[d] == lead.sizes[d] && (strides[d] == lead.strides[d] || sizes[d] == 1 || is_empty);
    return is_so;
  }
  // Whether it has the lead's shape, but for a length of one in the given dimension.
  bool is_reduced(const Geometry& lead, i64 from_end) const {
    bool is_so = dim == lead.dim && dim >= 2;
    for (i64 d = 0; is_so && d < dim; ++d) is_so = sizes[d] == (d == dim - from_end ? 1 : lead.sizes[d]);
    return is_so && is_contiguous();
  }
};

// False if the tensor reaches past the end of its storage.
static inline bool locate(Object* tensor, i64 extent, i64 item_size, Span& span) {
  void* const storage = of_tensor<void*>(tensor, f.storage_at);
  const i64 end = (of_tensor<i64>(tensor, f.offset_at) + extent) * item_size;
  if (!storage || (extent && end > field<i64>(storage, f.bytes_at))) return false;
  if (f.data_ptr(tensor + f.tensor_at, &span.start)) return false;  // This also ends a copy-on-write.
  span.end = span.start + extent * item_size;
  return true;
}

enum Kind { ELEMENTS, COUNTER, ROWS, COLUMNS, ANY_SHAPE, BLOCKS };
enum Order { DENSE, CONTIGUOUS, MATRICES, CHANNELS_LAST };
struct Column { i64 kind, source; Object* key; i64 real_dtype, complex_dtype, item_size, is_written; };
struct Measure { i64 numel, height, width, channels; };
struct Table {
  i64 keys, device_index, least_dim, most_dim, order, takes_real, takes_complex, column_count, lead;
  const Column* columns;
  i64 rows, *numels, *addresses;
  const i64* indices;
  Span *written, *read;
  Measure* measures;  // Without these, the host fills in the sizes.
};
const i64 ABSENT = -1;

struct Binding {
  const Table& table;
  Object* types;
  bool writes_inference;
  Object** cells;
  Span* spans;
  Object* last_type;
  Measure measure;

  bool is_plain(Object* cell, const Column& column) {
    if (Object* const type = field<Object*>(cell, f.type_at); type != last_type) {
      Size at = f.list_size(types);
      while (at-- && f.list_item(types, at) != type) {}
      if (at < 0) return false;
      last_type = type;
    }
    const i64 keys = of_tensor<i64>(cell, f.keys_at);
    if ((keys & ~(f.autograd_keys | f.ignored_keys)) != table.keys) return false;
    if (column.is_written && !writes_inference && !(keys & f.autograd_keys)) return false;
    if (table.device_index < 0) return true;
    int index;
    return !f.device_index(cell + f.tensor_at, &index) && index == table.device_index;
  }

  bool takes_lead(const Geometry& lead, i64 count, bool is_complex) {
    if (lead.dim < table.least_dim || lead.dim > table.most_dim) return false;
    if (!(is_complex ? table.takes_complex : table.takes_real)) return false;
    const bool is_contiguous = lead.is_contiguous();
    measure = {count << is_complex, 1, 1, 1};
    if (table.order <= CONTIGUOUS) return is_contiguous || (table.order == DENSE && lead.is_dense());
    if (lead.dim < 2 || !count || is_complex) return false;
    measure = {count, lead.sizes[lead.dim - 2], lead.sizes[lead.dim - 1], is_contiguous ? 1 : lead.sizes[1]};
    return table.order == MATRICES ? is_contiguous : !is_contiguous && lead.is_channels_last();
  }

  // The lead is the first column with a number for each element. The others are compared with it.
  bool takes_row() {
    Geometry lead = {}, own;
    i64 count = 0;
    bool is_complex = false;
    for (i64 turn = 0; turn < table.column_count; ++turn) {
      const i64 c = turn == 0 ? table.lead : turn - (turn <= table.lead);
      const Column& column = table.columns[c];
      if (!cells[c] || !is_plain(cells[c], column)) return false;
      const int dtype = of_tensor<unsigned short>(cells[c], f.dtype_at);
      i64 extent = 1;
      if (!own.read(cells[c])) return false;
      if (column.kind == COUNTER) {
        if (own.product() != 1) return false;
      } else if (column.kind == BLOCKS) {
        extent = (count + CODE_BLOCK - 1) / CODE_BLOCK;
        if (own.dim != 1 || own.sizes[0] != extent || !own.is_contiguous()) return false;
      } else if (column.kind != ELEMENTS) {
        if (column.kind != ANY_SHAPE && !own.is_reduced(lead, column.kind == ROWS ? 1 : 2)) return false;
        extent = own.extent();
      } else if (turn) {
        if (!own.is_laid_out_as(lead, !(extent = count))) return false;
      } else {
        lead = own, extent = count = own.product(), is_complex = dtype == column.complex_dtype;
        if (!takes_lead(lead, count, is_complex)) return false;
      }
      const bool is_paired = is_complex && column.kind != COUNTER;
      if (dtype != (is_paired ? column.complex_dtype : column.real_dtype)) return false;
      if (!locate(cells[c], extent, column.item_size << is_paired, spans[c])) return false;
    }
    return true;
  }
};

// (table, sources, types, writes_inference, written, rejected). Returns whether a size has changed.
static Object* bind(Object*, Object** args, Size) {
  const Table& table = *(Table*)f.as_address(args[0]);
  const i64 count = table.column_count;
  Object** const sources = (Object**)__builtin_alloca(2 * count * sizeof(Object*));
  Span* const spans = (Span*)__builtin_alloca(count * sizeof(Span));
  Binding row = {table, args[2], args[3] == f.yes, sources + count, spans};
  for (i64 c = 0; c < count; ++c)
    if (!(sources[c] = f.list_item(args[1], table.columns[c].source))) return nullptr;
  Span *written = table.written, *read = table.read;
  bool is_resized = false;
  for (i64 r = 0; r < table.rows; ++r) {
    const i64 index = table.indices[r];
    bool is_present = true;
    for (i64 c = 0; is_present && c < count; ++c) {
      Object* const item = f.list_item(sources[c], index);
      if (!item) return nullptr;
      is_present = c || item != f.none;
      Object* const key = table.columns[c].key;
      const bool is_plain = field<Object*>(item, f.type_at) == f.dict;
      row.cells[c] = key ? (is_plain ? f.plain_dict_item : f.dict_item)(item, key) : item;
    }
    if (is_present && !row.takes_row()) {
      Object* const number = f.new_number(index);
      if (!number || f.append(args[5], number)) return nullptr;
      f.release(number);
      is_present = false;
    }
    for (i64 c = 0; c < count; ++c) {
      Span& span = *(table.columns[c].is_written ? written : read)++;
      if (!is_present) {
        span.end = span.start;  // It keeps its place in the order of addresses.
        continue;
      }
      span = row.spans[c];
      table.addresses[c * table.rows + r] = span.start;
      if (table.columns[c].is_written && f.append(args[4], row.cells[c])) return nullptr;
    }
    if (!table.measures) continue;
    table.numels[r] = is_present ? row.measure.numel : ABSENT;
    Measure &old = table.measures[index], &now = row.measure;
    if (is_present && ((old.numel ^ now.numel) | (old.height ^ now.height) | (old.width ^ now.width) |
                       (old.channels ^ now.channels)))
      old = now, is_resized = true;
  }
  return held(is_resized ? f.yes : f.no);
}

// (tensors). An inference tensor has no counter. A race could lose an increment, but never all of them.
static Object* bump_versions(Object*, Object** args, Size) {
  for (Size at = 0, count = f.list_size(args[0]); at < count; ++at)
    if (void* counter = of_tensor<void*>(f.list_item(args[0], at), f.counter_at))
      ++field<volatile unsigned>(counter, f.version_at);
  return held(f.none);
}

// (tensors). Returns the start and the end of each, or None if any reaches past its storage.
static Object* spans_of(Object*, Object** args, Size) {
  const Size count = f.list_size(args[0]);
  Object* const result = count < 0 ? nullptr : f.new_bytes(nullptr, count * sizeof(Span));
  if (!result) return nullptr;
  Span* const spans = (Span*)f.bytes_data(result);
  for (Size at = 0; at < count; ++at) {
    Object* const tensor = f.list_item(args[0], at);
    const i64 item_size = f.element_size(of_tensor<unsigned short>(tensor, f.dtype_at));
    if (Geometry own; !own.read(tensor) || !locate(tensor, own.extent(), item_size, spans[at]))
      return f.release(result), held(f.none);
  }
  return result;
}

// (tensors...). Returns bytes that are equal only if all that eager asks of each tensor but its values is.
// They also tell whether it fits its storage. Of any other object they hold the type.
static Object* layouts(Object*, Object** args, Size count) {
  const i64 FIELDS = 6, MOST_DIMS = 64;
  i64 *const words = (i64*)__builtin_alloca(count * (FIELDS + 2 * MOST_DIMS) * sizeof(i64)), *next = words;
  for (Size at = 0; at < count; ++at) {
    Object *const item = args[at], *const type = field<Object*>(item, f.type_at);
    *next++ = (i64)type;
    if (type != f.tensor && type != f.parameter && !f.is_subtype(type, f.tensor)) continue;
    const i64 keys = *next++ = of_tensor<i64>(item, f.keys_at);
    const i64 dtype = of_tensor<unsigned short>(item, f.dtype_at);
    void* const storage = of_tensor<void*>(item, f.storage_at);
    int device = 0;
    Geometry own;
    if (!storage || !own.read(item) || own.dim > MOST_DIMS) {
      *next++ = -1;
      continue;
    }
    if ((keys & ~(f.autograd_keys | f.ignored_keys)) != f.cpu_keys)
      f.device_index(item + f.tensor_at, &device);
    const i64 extent = own.extent();
    const i64 end = (of_tensor<i64>(item, f.offset_at) + extent) * f.element_size(dtype);
    *next++ = own.dim | dtype << 8 | (i64)(unsigned char)device << 24;
    *next++ = !extent || end <= field<i64>(storage, f.bytes_at);
    for (i64 d = 0; d < own.dim; ++d) *next++ = own.sizes[d], *next++ = own.strides[d];
  }
  return f.new_bytes((char*)words, (next - words) * sizeof(i64));
}

// (params, state). Returns the gradient and the state of each. A tensor's hash is Python code, so the
// dictionary is walked once instead of being asked.
static Object* look_up(Object*, Object** args, Size) {
  const Size count = f.list_size(args[0]);
  Object *const grads = f.new_list(count), *const states = f.new_list(count), *result = nullptr;
  Size done = 0;
  for (Object* grad; grads && done < count && (grad = f.attribute(f.list_item(args[0], done), f.grad));)
    f.set_item(grads, done++, grad);
  struct Entry { Object *key, *value; };
  int bits = 1;
  while ((Size)1 << bits < 2 * f.dict_size(args[1])) ++bits;
  const Size mask = ((Size)1 << bits) - 1;
  Object* const memory = done == count && states ? f.new_bytes(nullptr, (mask + 1) * sizeof(Entry)) : nullptr;
  if (memory) {
    Entry *const entries = (Entry*)f.bytes_data(memory), entry;
    const auto place = [=](Object* key) {
      Size at = (unsigned long long)key * 0x9E3779B97F4A7C15ull >> (64 - bits);
      while (entries[at].key && entries[at].key != key) at = (at + 1) & mask;
      return entries + at;
    };
    Size position = 0;
    bool has_more = f.dict_next(args[1], &position, &entry.key, &entry.value);
    for (done = 0; has_more && done < count && entry.key == f.list_item(args[0], done);) {
      f.set_item(states, done++, held(entry.value));
      has_more = f.dict_next(args[1], &position, &entry.key, &entry.value);
    }
    if (done < count) {
      for (Size at = 0; at <= mask; ++at) entries[at] = {nullptr, f.none};
      for (position = 0; f.dict_next(args[1], &position, &entry.key, &entry.value);)
        *place(entry.key) = entry;
      for (; done < count; ++done) f.set_item(states, done, held(place(f.list_item(args[0], done))->value));
    }
    result = f.pair(2, grads, states);
  }
  f.release(memory), f.release(grads), f.release(states);
  return result;
}

// (owners, names and values, in turn). Returns whether each attribute is still the very same object.
static Object* has_attributes(Object*, Object** args, Size) {
  for (Size at = 0, count = f.list_size(args[0]); at < count; at += 3) {
    Object* const value = f.attribute(f.list_item(args[0], at), f.list_item(args[0], at + 1));
    f.release(value);
    if (value != f.list_item(args[0], at + 2)) return f.clear_error(), held(f.no);
  }
  return held(f.yes);
}

// Calls `visit` with the spans in each buffer of a list.
template <class Visit> static bool each_buffer(Object* list, Visit visit) {
  for (Size at = 0, count = f.list_size(list); at < count; ++at) {
    Buffer buffer;
    if (f.open_buffer(f.list_item(list, at), &buffer, 0)) return false;
    visit((const Span*)buffer.data, (i64)(buffer.bytes / sizeof(Span)));
    f.close_buffer(&buffer);
  }
  return true;
}

// A merge sort that costs little when the order is still nearly right.
static void sort_by_start(i64* order, i64* spare, i64 count, const Span* spans) {
  if (count < 2) return;
  const i64 half = count / 2;
  sort_by_start(order, spare, half, spans), sort_by_start(order + half, spare, count - half, spans);
  if (spans[order[half - 1]].start <= spans[order[half]].start) return;
  for (i64 at = 0; at < half; ++at) spare[at] = order[at];
  for (i64 left = 0, right = half; left < half;) {
    const bool is_right = right < count && spans[order[right]].start < spans[spare[left]].start;
    order[left + right - half] = is_right ? order[right] : spare[left];
    right += is_right, left += !is_right;
  }
}

// (notes, written, read). Returns whether a written span meets any other, or else the number of words
// that `notes` must have. They hold the written spans in order, which serves until one of those changes.
static Object* overlaps(Object*, Object** args, Size) {
  i64 count = 0;
  Buffer buffer;
  if (!each_buffer(args[1], [&](const Span*, i64 n) { count += n; })) return nullptr;
  if (f.open_buffer(args[0], &buffer, 0)) return nullptr;
  struct Notes { i64 used, is_found; }& notes = *(Notes*)buffer.data;
  const i64 words = 3 + 5 * count, has_room = buffer.bytes == words * 8;
  f.close_buffer(&buffer);
  if (!has_room) return f.new_number(words);
  Span *const known = (Span*)((i64*)&notes + 3), *next = known;
  i64 *const order = (i64*)(known + count), *const starts = order + count, *const ends = starts + count;
  i64 &has_order = ((i64*)&notes)[2], changes = !has_order;
  each_buffer(args[1], [&](const Span* spans, i64 n) {
    for (i64 at = 0; at < n; ++at, ++next)
      changes |= (next->start ^ spans[at].start) | (next->end ^ spans[at].end), *next = spans[at];
  });
  if (changes) {
    for (i64 at = 0; !has_order && at < count; ++at) order[at] = at;
    sort_by_start(order, starts, count, known);
    notes = {0, 0}, has_order = 1;
    for (i64 at = 0; at < count; ++at) {
      const Span span = known[order[at]];
      if (span.start == span.end) continue;
      notes.is_found |= notes.used && span.start < ends[notes.used - 1];
      starts[notes.used] = span.start, ends[notes.used++] = span.end;
    }
  }
  bool is_found = notes.is_found;
  const bool is_read = !notes.used || each_buffer(args[2], [&](const Span* spans, i64 n) {
    for (i64 at = 0; at < n; ++at) {
      const Span span = spans[at];
      if (span.start == span.end) continue;
      i64 last = 0;  // This becomes the last written span that starts before this one ends.
      for (i64 left = notes.used; left > 1; left -= left / 2)
        last += (starts[last + left / 2] < span.end) * (left / 2);
      is_found |= (starts[last] < span.end) & (ends[last] > span.start);
    }
  });
  return is_read ? held(is_found ? f.yes : f.no) : nullptr;
}

// (indices, count, limit, out), with addresses for the arrays. It is a stable radix sort. `out` gets the
// sorted indices and then the place that each came from, and has as much again as scratch memory.
static Object* sort_indices(Object*, Object** args, Size) {
  const i64 *keys = (i64*)f.as_address(args[0]), *places = nullptr;
  const i64 count = (i64)f.as_address(args[1]), limit = (i64)f.as_address(args[2]);
  for (i64 at = 0; at < count; ++at)
    if (keys[at] < 0 || keys[at] >= limit) return held(f.no);
  const int MOST_BITS = 11, length = 64 - __builtin_clzll(limit), passes = (length - 1) / MOST_BITS + 1;
  const int bits = (length - 1) / passes + 1, mask = (1 << bits) - 1;
  for (int pass = 0; pass < passes; ++pass) {
    i64 *const out = (i64*)f.as_address(args[3]) + (passes - 1 - pass) % 2 * 2 * count, next[1 << MOST_BITS];
    for (int digit = 0; digit <= mask; ++digit) next[digit] = 0;
    for (i64 at = 0; at < count; ++at) ++next[keys[at] >> pass * bits & mask];
    for (i64 digit = 0, total = 0; digit <= mask; ++digit)
      total += next[digit], next[digit] = total - next[digit];
    for (i64 at = 0; at < count; ++at) {
      const i64 to = next[keys[at] >> pass * bits & mask]++;
      out[to] = keys[at], out[count + to] = places ? places[at] : at;
    }
    keys = out, places = out + count;
  }
  return held(f.yes);
}

// A built-in function is called in a tenth of the time that ctypes takes.
extern "C" Object* make_function(const Imports* imports, int number) {
  const int FAST_CALL = 128;
  static Method methods[] = {
      {"bind", bind, FAST_CALL},         {"bump_versions", bump_versions, FAST_CALL},
      {"spans_of", spans_of, FAST_CALL}, {"look_up", look_up, FAST_CALL},
      {"overlaps", overlaps, FAST_CALL}, {"has_attributes", has_attributes, FAST_CALL},
      {"sort_indices", sort_indices, FAST_CALL}, {"layouts", layouts, FAST_CALL}};
  f = *imports;
  return f.new_function(methods + number, nullptr, nullptr);
}
"""
)
