
/* A sample is ${NAME}_ROW_COUNT rows of ${NAME}_ROW_SIZE values. Each call takes ${NAME}_INPUT_ROWS rows, or those that
 * remain, and does not keep the pointer. A `first_row` of 0 starts a new sample; any other must follow the last call's
 * rows. A failure discards the rows so far, as does any function that trains, predicts or changes the store. */
${name}_status ${name}_push_rows(${name}_trainer *trainer, int first_row, const float *rows);
$int8/* As the functions above, on the pushed sample, which each consumes. */
${name}_status ${name}_feed_pushed(${name}_trainer *trainer, const float *target);
${name}_status ${name}_predict_pushed(${name}_trainer *trainer, float *output);
${name}_status ${name}_evaluate_pushed(${name}_trainer *trainer, const float *target);
${name}_status ${name}_remember_pushed(${name}_trainer *trainer, const float *target);
