/* Written by Inlay. */
#ifndef CLASSIFIER_MODEL_H
#define CLASSIFIER_MODEL_H

#ifdef __cplusplus
extern "C" {
#endif
extern const unsigned char classifier_model[];
extern const unsigned int classifier_model_len;
#ifdef __cplusplus
}
#endif

/* real = scale * (integer - zero point) */
#define CLASSIFIER_MODEL_INPUT_0_BYTES 432 /* int8 [1, 12, 12, 3] */
#define CLASSIFIER_MODEL_INPUT_0_SCALE 7.83824269e-03f
#define CLASSIFIER_MODEL_INPUT_0_ZERO_POINT (0)
#define CLASSIFIER_MODEL_OUTPUT_0_BYTES 5 /* int8 [1, 5] */
#define CLASSIFIER_MODEL_OUTPUT_0_SCALE 3.90625000e-03f
#define CLASSIFIER_MODEL_OUTPUT_0_ZERO_POINT (-128)

/* For a tflite::MicroMutableOpResolver<CLASSIFIER_MODEL_OPERATORS>. */
#define CLASSIFIER_MODEL_OPERATORS 1
#define CLASSIFIER_MODEL_REGISTER(resolver) \
  do { \
    (resolver).AddEthosU(); /* ethos-u */ \
  } while (0)

#endif
