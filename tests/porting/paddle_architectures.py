"""Real Paddle architectures with seeded weights. Each comes with a maker of inputs of two sizes."""

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.vision import models
from paddle_packages import load

ARCHITECTURES = {}
CLAS, SEG = "paddleclas.ppcls.arch.backbone", "paddleseg.models"
X, NLP = "paddlex.inference.models", "paddlenlp.transformers"
# Kernel, channels in and out, stride, and whether it has squeeze-and-excitation. A line of text
# keeps more of its width than a picture would.
RECOGNIZER_BLOCKS = [
    [[3, 16, 32, 1, False]],
    [[3, 32, 64, 1, False], [3, 64, 64, 1, False]],
    [[3, 64, 128, (2, 1), False], [3, 128, 128, 1, False]],
    [[3, 128, 256, (1, 2), False], *[[5, 256, 256, 1, False]] * 4],
    [
        [5, 256, 512, (2, 1), True],
        [5, 512, 512, 1, True],
        [5, 512, 512, (2, 1), False],
        [5, 512, 512, 1, False],
    ],
]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def integers(high, *shape):
    return np.random.default_rng(shape).integers(1, high, shape)


def pictures(first=(64, 64), other=(96, 128), channels=3):
    return lambda is_other: [normal(3 + is_other, channels, *(other if is_other else first))]


def tokens(is_other):
    return [integers(90, *((4, 13) if is_other else (3, 10)))]


def add(name, build, inputs=pictures()):  # noqa: B008
    ARCHITECTURES[name] = build, inputs


def made(name, *args, **kwargs):
    return lambda: load(name)(*args, **kwargs)


def segmenter(name, backbone, **kwargs):
    return lambda: load(f"{SEG}.{name}")(num_classes=5, backbone=backbone(), **kwargs)


class Calling(nn.Layer):
    """PaddleX's own `forward` takes and returns NumPy arrays, so this calls what is inside."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner, x)


def head_of_model(inner, x):
    return inner.head(inner.model(x))


def of_paddlex(task, module, config, name, function=head_of_model, **settings):
    def build():
        made = load(f"{X}.{task}.modeling.{config}:{name}Config")(**settings)
        return Calling(load(f"{X}.{task}.modeling.{module}:{name}")(made), function)

    return build


def of_paddlenlp(family, config, name, **settings):
    sizes = {"vocab_size": 90, "hidden_size": 32, "intermediate_size": 48}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
    return lambda: load(f"{NLP}.{family}.modeling:{name}")(
        load(f"{NLP}.{family}.configuration:{config}")(**sizes | settings)
    )


class Crnn(nn.Layer):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2D(1, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D((8, 2))
        )
        self.reader = nn.LSTM(16, 12, num_layers=2, direction="bidirect")
        self.head = nn.Linear(24, 7)

    def forward(self, x, labels, lengths):
        columns = self.features(x).flatten(1, 2).transpose([0, 2, 1])
        logits = self.head(self.reader(columns)[0]).transpose([1, 0, 2])
        frames = paddle.full([logits.shape[1]], logits.shape[0], "int64")
        return functional.ctc_loss(logits, labels, frames, lengths), logits


def lines_of_text(is_other):
    rows, width, length = (4, 28, 6) if is_other else (3, 20, 5)
    labels = integers(7, rows, length).astype("int32")
    return [normal(rows, 1, 16, width), labels, integers(length, rows)]


def detections(model, x):
    found = model.model(x)
    return found["intermediate_logits"], found["intermediate_reference_points"]


add("lenet", models.LeNet, pictures((28, 28), (28, 28), 1))
add("alexnet", lambda: models.alexnet(num_classes=5), pictures((224, 224), (224, 224)))
add("vgg", lambda: models.vgg11(batch_norm=True, num_classes=0), pictures((32, 32), (48, 64)))
add("resnet", lambda: models.resnet18(num_classes=5))
add("resnext", lambda: models.resnext50_32x4d(num_classes=5))
add("mobilenet_v1", lambda: models.mobilenet_v1(scale=0.25, num_classes=5))
add("mobilenet_v2", lambda: models.mobilenet_v2(scale=0.25, num_classes=5))
add("mobilenet_v3", lambda: models.mobilenet_v3_small(scale=0.35, num_classes=5))
add("densenet", lambda: models.densenet121(num_classes=5))
add("squeezenet", lambda: models.squeezenet1_1(num_classes=5))
add("shufflenet", lambda: models.shufflenet_v2_x0_25(num_classes=5))
add("googlenet", lambda: models.googlenet(num_classes=5), pictures((224, 224), (224, 224)))
add("inception", lambda: models.inception_v3(num_classes=5), pictures((107, 107), (128, 120)))
add(
    "transformer",
    lambda: nn.Transformer(16, 4, 2, 2, 24),
    lambda other: [normal(3 + other, 7 + 2 * other, 16), normal(3 + other, 5 + other, 16)],
)
add("crnn", Crnn, lines_of_text)
add(
    "pp_lcnet",
    made(
        f"{CLAS}.legendary_models.pp_lcnet:PPLCNet_x0_25",
        class_num=5,
        lr_mult_list=[0.1, 0.2, 0.5, 1.0, 1.0, 2.0],
    ),
)
add("pp_hgnet_v2", made(f"{CLAS}.legendary_models.pp_hgnet_v2:PPHGNetV2_B0", class_num=5))
add("efficientnet", made(f"{CLAS}.model_zoo.efficientnet:EfficientNetB0", class_num=5))
add(
    "vit",
    made(
        f"{CLAS}.model_zoo.vision_transformer:VisionTransformer",
        32,
        8,
        class_num=5,
        embed_dim=24,
        depth=2,
        num_heads=3,
        drop_path_rate=0.2,
        drop_rate=0.1,
    ),
    pictures((32, 32), (32, 32)),
)
add(
    "swin",
    made(
        f"{CLAS}.legendary_models.swin_transformer:SwinTransformer",
        64,
        class_num=5,
        embed_dim=12,
        depths=[2, 2],
        num_heads=[2, 4],
        window_size=4,
    ),
    pictures((64, 64), (64, 64)),
)
add("pp_liteseg", segmenter("pp_liteseg:PPLiteSeg", made(f"{SEG}.backbones.stdcnet:STDC1")))
add(
    "deeplab",
    segmenter(
        "deeplab:DeepLabV3P", made(f"{SEG}.backbones.resnet_vd:ResNet18_vd", output_stride=16)
    ),
)
add(
    "segformer",
    segmenter(
        "segformer:SegFormer",
        made(f"{SEG}.backbones.mix_transformer:MixVisionTransformer_B0"),
        embedding_dim=32,
    ),
)
add(
    "ocr_recognizer",
    of_paddlex(
        "text_recognition",
        "pp_ocrv5_mobile_rec",
        "_config_pp_ocrv5_mobile_rec",
        "PPOCRV5MobileRec",
        head_out_channels=37,
        backbone_config={"scale": 0.5, "divisor": 16, "block_configs": RECOGNIZER_BLOCKS},
    ),
    pictures((48, 32), (48, 56)),
)
add(
    "ocr_detector",
    of_paddlex(
        "text_detection", "pp_ocrv5_mobile_det", "_config_pp_ocrv5_mobile", "PPOCRV5MobileDet"
    ),
    pictures((32, 32), (64, 96)),
)
add(
    "rt_detr",
    of_paddlex(
        "object_detection",
        "rt_detr",
        "_config_rt_detr",
        "RTDETR",
        detections,
        num_queries=10,
        decoder_layers=2,
    ),
)
add("ernie", of_paddlenlp("ernie", "ErnieConfig", "ErnieForSequenceClassification"), tokens)
add(
    "llama", of_paddlenlp("llama", "LlamaConfig", "LlamaForCausalLM", num_key_value_heads=2), tokens
)
add("ghostnet", made(f"{CLAS}.model_zoo.ghostnet:GhostNet_x0_5", class_num=5))
add(
    "resnest",
    made(
        f"{CLAS}.model_zoo.resnest:ResNeSt",
        [1, 1, 1, 1],
        radix=2,
        deep_stem=True,
        avg_down=True,
        avd=True,
        class_num=5,
    ),
)
add(
    "mobilevit",
    made(f"{CLAS}.model_zoo.mobilevit:MobileViT_XXS", class_num=5),
    pictures((64, 64), (64, 64)),
)
add(
    "convnext",
    made(
        f"{CLAS}.model_zoo.convnext:ConvNeXt",
        class_num=5,
        depths=[1, 1, 2, 1],
        dims=[8, 16, 24, 32],
        drop_path_rate=0.2,
    ),
)
add("pvt_v2", made(f"{CLAS}.model_zoo.pvt_v2:PVT_V2_B0", class_num=5))
add(
    "levit",
    made(f"{CLAS}.model_zoo.levit:LeViT_128S", class_num=5),
    pictures((224, 224), (224, 224)),
)
add("bisenet", made(f"{SEG}.bisenet:BiSeNetV2", 5))
add("fast_scnn", made(f"{SEG}.fast_scnn:FastSCNN", 5))
add(
    "topformer",
    segmenter("topformer:TopFormer", made(f"{SEG}.backbones.top_transformer:TopTransformer_Tiny")),
    pictures((64, 64), (128, 128)),
)
add(
    "ocr_tiny",
    of_paddlex(
        "text_recognition",
        "pp_ocrv6_tiny_rec",
        "_config_pp_ocrv6_tiny_rec",
        "PPOCRV6TinyRec",
        head_out_channels=37,
    ),
    pictures((48, 32), (48, 56)),
)
add(
    "roformer",
    of_paddlenlp(
        "roformer", "RoFormerConfig", "RoFormerForSequenceClassification", embedding_size=32
    ),
    tokens,
)
add(
    "albert",
    of_paddlenlp("albert", "AlbertConfig", "AlbertForSequenceClassification", embedding_size=16),
    tokens,
)


def build(name):
    paddle.seed(0)
    np.random.seed(0)  # noqa: NPY002
    return ARCHITECTURES[name][0]()
