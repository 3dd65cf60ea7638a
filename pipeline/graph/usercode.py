from pipeline.usercode.modules import describe as describe
