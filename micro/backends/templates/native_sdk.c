/* Written by microtrain, for the Makefile beside it. */
#include "py/dynruntime.h"

static Buffer open_buffer(void *object) {
    mp_buffer_info_t info = {NULL, 0, 0};
    mp_get_buffer(object, &info, MP_BUFFER_READ);
    Buffer buffer = {info.buf, info.len, info.typecode};
    return buffer;
}

static mp_obj_t native(size_t count, const mp_obj_t *objects) {
    return MP_OBJ_NEW_SMALL_INT(native_call(count, objects, count ? MP_OBJ_SMALL_INT_VALUE(objects[0]) : 0));
}
static MP_DEFINE_CONST_FUN_OBJ_VAR_BETWEEN(native_object, 0, 6, native);

mp_obj_t mpy_init(mp_obj_fun_bc_t *self, size_t n_args, size_t n_kw, mp_obj_t *args) {
    MP_DYNRUNTIME_INIT_ENTRY
    /* Some Xtensa compilers fold an index into the table's address, which mpy_ld.py then cannot relocate. */
    const uint16_t *volatile names = mp_native_qstr_table;
    mp_store_global(names[&MP_QSTR_native - mp_native_qstr_table], MP_OBJ_FROM_PTR(&native_object));
    MP_DYNRUNTIME_INIT_EXIT
}
